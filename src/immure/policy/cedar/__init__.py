"""Cedar rules: the schema that they are written against, and the checks made when they are loaded."""
