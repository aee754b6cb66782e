"""What a layer reads or changes beside its arguments, and putting that back."""
