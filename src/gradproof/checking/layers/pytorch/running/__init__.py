"""Running a layer many times over: forward and backward passes on copies."""
