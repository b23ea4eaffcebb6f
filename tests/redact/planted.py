"""Made-up secrets of many kinds, each with a text that holds it as programs really do."""

from base64 import b64encode
from random import Random
from string import ascii_letters, ascii_uppercase, digits

_random = Random(0)


def _token(length, alphabet=ascii_letters + digits):
    return "".join(_random.choices(alphabet, k=length))


def _in(form, secret):
    return form.replace("%s", secret), secret


PLANTED = {
    "visa": _in("pay with %s", "4242424242424242"),
    "mastercard": _in("card %s, exp 01/30", "5555 5555 5555 4444"),
    "amex": _in("%s", "3782-822463-10005"),
    "iban": _in("to %s today", "DE89370400440532013000"),
    "ssn": _in("of %s", "078-05-1120"),
    "aws key": _in("as %s", "AKIA" + _token(16, ascii_uppercase + "234567")),
    "aws secret": _in("%s", f"{_token(13)}/{_token(26)}"),
    "google": _in("https://maps.example.test/?key=%s", "AIza" + _token(35)),
    "azure": _in("AccountName=a;AccountKey=%s;Endpoint=x", _token(86) + "=="),
    "github": _in("git clone https://%s@example.test/a.git", "ghp_" + _token(36)),
    "gitlab": _in("%s", "glpat-" + _token(20)),
    "slack": _in("%s", f"xoxb-123456789012-{_token(24)}"),
    "slack hook": _in("https://hooks.slack.com/services/T0/B0/%s", _token(24)),
    "stripe": _in("use %s", "sk_test_" + _token(24)),
    "model key": _in("use %s.", "sk-proj-" + _token(48)),
    "hugging face": _in("%s", "hf_" + _token(34)),
    "sendgrid": _in("%s", f"SG.{_token(22)}.{_token(43)}"),
    "jwt": _in("session %s ends", f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{_token(43)}"),
    "pem": _in("-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----", _token(64)),
    "basic": _in("Authorization: Basic %s", b64encode(b"jo:tr0ub4dor").decode()),
    "bearer": _in("-H 'Authorization: Bearer %s'", _token(12)),
    "cookie": _in("Cookie: sid=%s; theme=dark", _token(12)),
    "header": _in("X-Api-Key: %s", _token(12)),
    "curl": _in("curl -u jo:%s https://example.test", "tr0ub4dor"),
    "mysql": _in("mysql -u root -p%s orders", "s3same!x"),
    "option": _in("deploy --password %s --force", "opensesame"),
    "url": _in("postgres://app:%s@db.example.test/orders", "hunter2x"),
    "presigned": _in("https://b.example.test/a?X-Amz-Signature=%s&x=1", _token(64, "abcdef012")),
    "sas": _in("https://b.example.test/a?sv=2024&sig=%s", _token(30)),
    "variable": _in("export DB_PASSWORD='%s'", "correct horse"),
    "json": _in('got {"user": "jo", "password": "%s"} back', "staple-battery"),
    "yaml": _in("user: jo\npassword: %s\n", "swordfish"),
    "pin": _in("pin=%s", "739146"),
    "spoken pin": _in("PIN %s, then #", "618203"),
    "key body": _in("MIIE" + _token(60) + "\n%s", _token(64)),
    "prose": _in("your password is %s", "Xk29-qpl"),
    "mailgun": _in("%s", "key-" + _token(32, "0123456789abcdef")),
    "resend": _in("%s", f"re_{_token(8)}_{_token(24)}"),
    "atlassian": _in("%s", "ATATT3" + _token(80)),
    "tailscale": _in("%s", f"tskey-auth-{_token(12)}-{_token(32)}"),
    "client secret": _in("pi_3MtwBwLkdIwHu7ix_secret_%s", _token(25)),
    "hash": _in("$2b$12$%s", _token(53)),
    "query": _in("https://maps.example.test/a?key=%s&q=1", _token(30)),
    "redis": _in("redis-cli -h cache -a %s PING", "s3cr3tredis"),
    "openssl": _in("openssl rsa -passin pass:%s", "opensslpw1"),
    "sql": _in("CREATE USER jo WITH PASSWORD '%s'", "sqlpass123"),
    "mysql user": _in("alter user jo identified by '%s';", "sqlpass456"),
    "xml": _in('<wsse:Password Type="text">%s</wsse:Password>', "xmlpass789"),
    "netrc": _in("machine example.test login jo password %s", "netrcpass1"),
    "one-time code": _in("Your verification code is %s.", "482913"),
    "across a cut": _in("x" * 85 + " %s " + "y" * 60, "ghp_" + _token(36)),
    "across a long cut": _in("x " * 93 + "%s " + "y" * 60, "ghp_" + _token(36)),
}


def leaked(output):
    """The kinds of which the output holds the secret, or the start or the end of it."""
    output = output.replace("\\", "")  # as Markdown escapes
    return [
        kind
        for kind, (_, secret) in PLANTED.items()
        if secret[:12] in output or secret[-12:] in output
    ]
