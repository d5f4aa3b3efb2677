"""A sweep's bookkeeping: events in, commands out. It knows nothing of Ray, touches no file and reads no clock."""
