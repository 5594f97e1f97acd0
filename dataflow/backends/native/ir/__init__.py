"""The typed intermediate representation of native code, its passes, and its emission."""
