"""One module of cases for each op or family of ops. `case.groups` finds them."""
