"""The C engine and its binding. No code outside this package sees a pointer."""
