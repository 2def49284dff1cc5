"""What every operation is made of: the Op, the Param and the checks of shapes."""
