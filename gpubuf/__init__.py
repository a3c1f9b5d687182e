from gpubuf.errors import FormatError, NotReady
