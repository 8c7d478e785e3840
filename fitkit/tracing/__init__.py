"""Reading, comparing and rewriting jaxprs, the programs that JAX records when it traces a function."""
