"""The intermediate representation: types, ops and graphs; their builder, verifier and text."""
