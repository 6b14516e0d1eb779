"""One codec for each protocol: messages to request bytes, and response bytes to replies. No I/O."""
