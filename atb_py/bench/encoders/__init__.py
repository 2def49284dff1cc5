"""`atb bench encoders`: graphs of other libraries' modules, against the engines that compile such modules."""
