"""The machinery of operators: op types, definitions, selection and plans."""
