"""The table of operators, which drives the contract tests, the checker and the doctor."""
