"""The operations. A file is a family: public functions beside adjoints."""
