"""Continual generalized category discovery: Base-CGCD, Happy and DMCL."""
