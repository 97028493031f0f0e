"""Operator packages. These modules import pydantic, so they are imported only once a package is used."""
