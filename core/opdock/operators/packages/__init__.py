"""Build and read operator packages. These modules import pydantic, so import them only once one is used."""
