"""What kind a critical point is: in high precision, in floats, or from a dumped Hessian alone."""
