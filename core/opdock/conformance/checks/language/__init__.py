"""Check the optional parts of the kernel language, with a module for each part."""

import importlib

from opdock.plugin import LanguagePart

for _module in (*LanguagePart, "all_parts"):
    importlib.import_module(f"{__name__}.{_module}")
