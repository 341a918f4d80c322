"""What ranks compare, to find a mistake. It knows no concrete operation."""
