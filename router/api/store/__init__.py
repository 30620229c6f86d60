"""Where stored responses are kept, so that every router finds them, and one can go on where another ended."""
