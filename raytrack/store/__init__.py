"""What a sweep keeps in storage, through pyarrow.fs."""
