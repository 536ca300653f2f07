"""Tables that describe data before any model is fitted."""
