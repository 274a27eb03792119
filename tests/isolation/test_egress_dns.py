"""What the sandboxes' name server answers. The records are in hack/testbed/dns.yaml."""

import json

from harness import eventually, world

A, MX, TXT, SRV = 1, 15, 16, 33
NOERROR, SERVFAIL, NXDOMAIN = 0, 2, 3
ASK = """
import json, socket, struct, sys
name, kind, transport = sys.argv[1:]
labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
query = struct.pack(">6H", 1, 0x100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, int(kind), 1)
server = next(line.split()[1] for line in open("/etc/resolv.conf") if line.startswith("nameserver"))
link = socket.socket(type=socket.SOCK_STREAM if transport == "tcp" else socket.SOCK_DGRAM)
link.settimeout(10)
link.connect((server, 53))
if transport == "tcp":
    link.sendall(struct.pack(">H", len(query)) + query)
    stream = link.makefile("rb")
    reply = stream.read(int.from_bytes(stream.read(2), "big"))
else:
    link.send(query)
    reply = link.recv(65535)
_, flags, _, answers = struct.unpack(">4H", reply[:8])
print(json.dumps([flags & 15, answers, bool(flags & 0x200), reply[len(query):].hex()]))
"""


def ask(box, name, kind, transport="udp"):
    """The response code, the number of answers and whether it was truncated; and the answers' bytes."""
    done = box.Exec(argv=["python3", "-c", ASK, name, str(kind), transport])
    assert done.exit_code == 0, done.stderr
    *summary, answers = json.loads(done.stdout)
    return tuple(summary), bytes.fromhex(answers)


def test_a_rules_names_have_srv_and_txt_records_and_a_silent_upstream_is_not_a_missing_name(new_tenant):
    names = ["db.records.test", "_db._tcp.db.records.test", "*.many.records.test", "db.silent.test"]
    rules = [{"cidrs": [f"{world.API}/32"], "names": names}, {"hosts": ["web.records.test"]}]
    box = new_tenant(template={"egress": rules}).open()
    one, none, missing = (NOERROR, 1, False), (NOERROR, 0, False), (NXDOMAIN, 0, False)

    summary, answers = ask(box, "_db._tcp.db.records.test", SRV)
    assert (summary, (5432).to_bytes(2) + b"\x05node1" in answers) == (one, True)
    summary, answers = ask(box, "db.records.test", TXT)
    assert (summary, answers.endswith(b"replicaSet=main")) == (one, True)
    for question, expected in [
        (("_db._tcp.many.records.test", SRV), (NOERROR, 0, True)),
        (("_db._tcp.many.records.test", SRV, "tcp"), (NOERROR, 30, False)),
        # These three exist upstream, but are not passed on.
        (("db.records.test", MX), none),
        (("web.records.test", TXT), none),
        (("_other._tcp.db.records.test", SRV), missing),
        (("db.records.test", A), none),
        (("absent.many.records.test", A), missing),
        (("db.silent.test", A), (SERVFAIL, 0, False)),
    ]:
        assert ask(box, *question)[0] == expected, question
    blocked = eventually(lambda: box.ListBlockedHosts().hosts)
    assert [entry.host for entry in blocked] == ["_other._tcp.db.records.test"]
