"""What a call is made of: nested arguments, tensor subclasses, and their names."""
