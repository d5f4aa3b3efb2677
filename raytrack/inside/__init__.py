"""What runs inside a command's program to tell its trial what happened there.

It needs only the standard library, as the program may have an environment of its own. It writes files in the attempt's
scratch folder, which outlast a crash of the program, and ``raytrack/command`` reads them.
"""
