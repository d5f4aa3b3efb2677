from raytrack.cli import main

main(prog_name="raytrack")
