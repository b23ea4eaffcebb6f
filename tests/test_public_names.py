import re
from pathlib import Path

import specaudit


def test_type_checkers_see_each_public_name_at_its_real_home():
    stub = Path(specaudit.__file__).with_suffix(".pyi").read_text()
    imports = re.findall(r"from specaudit\.(\S+) import (\w+) as \2", stub)
    assert {name: home for home, name in imports} == specaudit._HOMES
    assert all(getattr(specaudit, name) for name in specaudit.__all__)
