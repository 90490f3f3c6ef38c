"""The origin and the contenders: each writes its config and returns its command."""

import random
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import firewall
from clients import ab
from loads import Load
from processes import output_of

KEYS = {
    "p256": ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"],
    "rsa": ["-newkey", "rsa:2048"],
}


@dataclass(frozen=True)
class Setting:
    """What one start of a server is given."""

    load: Load
    # Its own empty folder, inside the run's.
    folder: Path
    port: int
    origin_port: int

    @property
    def cert(self) -> Path:
        """The certificate. Its key is in the same place, with `.key` added."""
        return self.folder.parent / f"{self.load.key}.pem"


@dataclass(frozen=True)
class Contender:
    name: str
    program: str
    configure: Callable[[str, Setting], list[str]]
    version_flag: str

    def version(self) -> str:
        line = output_of([self.program, self.version_flag]).splitlines()[0]
        return line.partition(" - ")[0]


def make_certificates(folder: Path) -> None:
    def issue(name: str, key: list[str], more: list[str]) -> None:
        files = ["-out", f"{folder}/{name}.pem", "-keyout", f"{folder}/{name}.pem.key"]
        request = ["openssl", "req", "-x509", "-nodes", "-days", "30"]
        output_of([*request, "-subj", f"/CN={name}", *key, *files, *more])

    issue("ca", KEYS["p256"], ["-addext", "keyUsage=keyCertSign"])
    issuer = ["-CA", f"{folder}/ca.pem", "-CAkey", f"{folder}/ca.pem.key"]
    leaf = [
        "-addext",
        "subjectAltName=DNS:localhost",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    for name, key in KEYS.items():
        issue(name, key, issuer + leaf)


def body(load: Load) -> bytes:
    return random.Random(load.kib).randbytes(load.kib * 1024)


def nginx_command(program: str, folder: Path, main: str, http: str) -> list[str]:
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    temporary = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    # Started by root, workers would become nobody, who cannot read the run's folder.
    user = "user root;" if folder.stat().st_uid == 0 else ""
    config = folder / "nginx.conf"
    config.write_text(f"""
        {main} {user}
        daemon off; pid {folder}/pid; error_log stderr warn;
        worker_processes 1; worker_rlimit_nofile 8192;
        events {{ worker_connections 4096; }}
        http {{
            {temporary}
            access_log off;
            open_file_cache max=4096 inactive=1h; open_file_cache_valid 1h;
            keepalive_requests 1000000000; keepalive_timeout 1h;
            {http}
        }}
    """)
    return [program, "-e", "stderr", "-c", str(config)]


def origin(program: str, setting: Setting) -> list[str]:
    (setting.folder / "body").write_bytes(body(setting.load))
    rule = "public, max-age=3600" if setting.load.cacheable else "no-store"
    http = f"""
        server {{
            listen 127.0.0.1:{setting.port} backlog=4096;
            root {setting.folder}; sendfile off;
            location / {{ try_files /body =404; add_header Cache-Control "{rule}"; }}
            location = /status {{ stub_status; }}
        }}
    """
    return nginx_command(program, setting.folder, "", http)


def origin_requests(port: int) -> int:
    """How many requests the origin has had, this one included."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/status", timeout=10) as status:
        return int(status.read().splitlines()[2].split()[2])


def nginx(program: str, setting: Setting) -> list[str]:
    load, folder = setting.load, setting.folder
    main, server = load.nginx_main, load.nginx_server
    if load.rules:
        (folder / "waf.conf").write_text(load.rules())
        program, main = firewall.NGINX, firewall.MODULES + main
        server += f"modsecurity on; modsecurity_rules_file {folder}/waf.conf;"
    # The `http2` word of `listen` is the spelling that old and new versions both take.
    http = f"""
        proxy_cache_path {folder}/cache keys_zone=cache:16m inactive=1h use_temp_path=off;
        upstream origin {{
            server 127.0.0.1:{setting.origin_port};
            keepalive 256; keepalive_requests 1000000000;
        }}
        server {{
            listen 127.0.0.1:{setting.port} ssl http2 backlog=4096;
            ssl_certificate {setting.cert}; ssl_certificate_key {setting.cert}.key;
            ssl_protocols TLSv1.2 TLSv1.3;
            output_buffers 1 128k;
            {server}
            location / {{
                proxy_pass http://origin; proxy_http_version 1.1;
                proxy_set_header Connection ""; proxy_set_header Host $http_host;
                proxy_set_header X-Forwarded-For $remote_addr;
                proxy_cache {"cache" if load.cacheable else "off"};
            }}
        }}
    """
    return nginx_command(program, folder, main, http)


def haproxy(program: str, setting: Setting) -> list[str]:
    load = setting.load
    caching = "http-request cache-use cache\nhttp-response cache-store cache"
    if load.generator is ab:
        # Its cache ignores HTTP/1.0, which ab speaks. A constant costs it less than a hit would.
        constant = setting.folder / "body"
        constant.write_bytes(body(load))
        caching = f"http-request return content-type text/plain file {constant}"
    config = setting.folder / "haproxy.cfg"
    config.write_text(f"""
        global
            nbthread 1
            maxconn 2000
            tune.bufsize {32768 if load.kib > 16 else 16384}
        defaults
            mode http
            timeout connect 10s
            timeout client 1h
            timeout server 1h
        cache cache
            total-max-size 64
            max-object-size 1048576
            max-age 3600
        listen edge
            bind 127.0.0.1:{setting.port} ssl crt {setting.cert} alpn h2,http/1.1
            option forwardfor
            http-reuse always
            {caching if load.cacheable else ""}
            server origin 127.0.0.1:{setting.origin_port}\n""")
    return [program, "-db", "-f", str(config)]


def phoenix(program: str, setting: Setting) -> list[str]:
    config, waf = setting.folder / "phoenix.toml", ""
    if setting.load.rules:
        (setting.folder / "waf.conf").write_text(setting.load.rules())
        waf = 'waf = { rules = "waf.conf" }'
    config.write_text(f"""
        [edge]
        listen = "127.0.0.1:{setting.port}"
        workers = 1
        {setting.load.phoenix_edge}

        [[site]]
        domains = ["localhost"]
        origin = "http://127.0.0.1:{setting.origin_port}"
        cert = "{setting.cert}"
        key = "{setting.cert}.key"
        {waf}
        {setting.load.phoenix_site}
    """)
    return [program, "up", str(config), "--state", str(setting.folder / "state")]


def phoenix_with_no_rules(program: str, setting: Setting) -> list[str]:
    return phoenix(program, replace(setting, load=replace(setting.load, rules=None)))
