"""The one primitive, from a call to its handler. It knows no operation."""
