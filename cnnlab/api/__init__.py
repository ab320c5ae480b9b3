"""The objects and functions that users call. They check their arguments and hand the work down."""
