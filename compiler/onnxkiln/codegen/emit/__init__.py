"""What schedules are written against: loops, vectors and scalar functions."""
