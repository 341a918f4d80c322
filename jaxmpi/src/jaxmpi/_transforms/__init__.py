"""What acts on whole functions that communicate."""
