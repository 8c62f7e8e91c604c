"""A file for each family of models. Each defines a `FAMILY`, and is found by being here."""
