"""The rules and the request of the firewall loads. Both engines read the same file."""

import os
from pathlib import Path

from processes import BenchError

BESIDE = Path(__file__).absolute().parents[2] / "shared/data/crs-4.28"
CRS = Path(os.environ.get("CRS_DIR", BESIDE)).absolute()
RECOMMENDED = Path("/etc/nginx/modsecurity.conf")
# The ModSecurity module fits only the nginx that Debian built it for.
NGINX = "/usr/sbin/nginx"
MODULES = "".join(
    f"load_module /usr/lib/nginx/modules/{name}_module.so;"
    for name in ["ndk_http", "ngx_http_modsecurity"]
)

QUERY = "?category=garden-tools&page=2&sort=price_asc"
# Each set of rules must block this, or it is not in force.
ATTACK = "?q=word00042x%3Cscript%3Ealert(1)%3C/script%3E"
BROWSER = (
    (
        "User-Agent",
        "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0",
    ),
    ("Accept", "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"),
    ("Accept-Language", "en-US,en;q=0.5"),
    ("Accept-Encoding", "gzip, deflate, br, zstd"),
    ("Referer", "https://localhost/products?page=1"),
    ("Cookie", "session=8f14e45fceea167a5a36dedd4bea2543; theme=dark"),
    ("Upgrade-Insecure-Requests", "1"),
    ("Sec-Fetch-Dest", "document"),
    ("Sec-Fetch-Mode", "navigate"),
    ("Sec-Fetch-Site", "same-origin"),
)


def core_rule_set() -> str:
    """With no audit log, and no reading of a hit's body, which Phoenix does not do either."""
    if not CRS.is_dir():
        raise BenchError(
            f"this load needs the Core Rule Set 4.28 in {CRS}, or in $CRS_DIR"
        )
    if not RECOMMENDED.is_file():
        raise BenchError("this load needs Debian's libnginx-mod-http-modsecurity")
    recommended = RECOMMENDED.read_text().replace(
        " unicode.mapping", f" {RECOMMENDED.with_name('unicode.mapping')}"
    )
    lines = recommended.splitlines()
    return "\n".join(
        [
            *(line for line in lines if not line.startswith(("SecAudit", "SecStatus"))),
            "SecRuleEngine On",
            "SecResponseBodyAccess Off",
            f"Include {CRS}/crs-setup.conf.example",
            f"Include {CRS}/rules/*.conf\n",
        ]
    )


def substrings() -> str:
    return "SecRuleEngine On\n" + "".join(
        f'SecRule QUERY_STRING "@contains word{n:05}x" "id:{n},phase:1,deny"\n'
        for n in range(1, 10_001)
    )
