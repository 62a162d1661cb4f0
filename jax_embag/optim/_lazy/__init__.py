"""`lazy`, and the interpreter that runs its optimizer on the touched rows alone."""
