import signal

# A suite started in the background inherits an ignored Ctrl-C, and would pass that on to what it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
