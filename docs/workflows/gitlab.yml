# .gitlab-ci.yml
specaudit:
  image: python:3.13
  before_script:
    - python -m pip install pytest "git+https://github.com/OWNER/specaudit@REVISION"
  script:
    - python -m pytest --specaudit-journals journals || status=$?
    - specaudit check journals --format gitlab=code-quality.json --format junit=specaudit.xml
    - exit "${status:-0}"
  artifacts:
    when: always
    reports:
      codequality: code-quality.json
      junit: specaudit.xml
