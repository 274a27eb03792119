//! Limits on size and depth.

use thimble_policy::{Command, MAX_COMMAND_BYTES, MAX_DEPTH, MAX_WORDS, Request, Verdict};

use crate::support::{judge, named};

/// An opening and a closing that nest.
const NESTINGS: [(&str, &str); 19] = [
    ("( ", " )"),
    ("{ ", "; }"),
    ("echo $(", ")"),
    ("echo \"$(", ")\""),
    ("cat <(", ")"),
    ("echo ${x:-", "}"),
    ("echo ${x:-$(", ")}"),
    ("echo $(( $(", ") ))"),
    ("echo ${x[$(", ")]}"),
    ("x=($(", "))"),
    ("[[ $(", ") ]]"),
    ("if true; then ", "; fi"),
    ("while true; do ", "; done"),
    ("for x in a; do ", "; done"),
    ("case x in x) ", ";; esac"),
    ("f() { ", "; }"),
    ("env ", ""),
    ("eval ", ""),
    ("xargs nice ", ""),
];

fn nest((open, close): (&str, &str), depth: usize) -> String {
    format!("{}true{}", open.repeat(depth), close.repeat(depth))
}

#[test]
fn deep_nesting_is_refused_within_a_small_stack() {
    let check = || {
        let open = named("open");
        for nesting in NESTINGS {
            assert_eq!(judge(&open, &nest(nesting, 5)).verdict, Verdict::Allow, "{nesting:?}");
            for depth in 6..=MAX_DEPTH {
                judge(&open, &nest(nesting, depth));
            }
            for depth in [MAX_DEPTH + 2, 20_000] {
                assert_eq!(judge(&open, &nest(nesting, depth)).verdict, Verdict::Deny, "{nesting:?} {depth}");
            }
        }
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(check).unwrap().join().unwrap();
}

#[test]
fn commands_past_a_limit_are_refused_even_under_open() {
    let doubling = (1..30).map(|n| format!("f{n}() {{ f{0}; f{0}; }}; ", n - 1)).collect::<Vec<_>>().concat();
    for (command, why) in [
        (format!("echo {}", "a".repeat(MAX_COMMAND_BYTES)), "longer than"),
        ("a ".repeat(MAX_WORDS + 1), "words"),
        (nest(("x=1; while true; do ", "; x=2; done; x=1"), 30), "too long"),
        (format!("f0() {{ true; }}; {doubling} f19"), "too long"),
        ("echo a\0b".to_owned(), "NUL"),
        (" # nothing\n".to_owned(), "empty"),
    ] {
        let decision = judge(&named("open"), &command);
        assert_eq!((decision.verdict, decision.run), (Verdict::Deny, None), "{why}");
        assert!(decision.reason.contains(why), "{}", decision.reason);
    }
}

#[test]
fn argv_has_the_same_limits() {
    for argv in
        [vec![], vec!["a".to_owned(); MAX_WORDS + 1], vec!["a".repeat(MAX_COMMAND_BYTES + 1)], vec!["a\0".to_owned()]]
    {
        assert_eq!(named("open").judge(&Request::new(Command::Argv(&argv))).verdict, Verdict::Deny);
    }
}

#[test]
fn what_agents_really_send_is_within_the_limits() {
    let source = "    print(f'{x} costs $5', \"`a`\")  # (((\n".repeat(15_000);
    for command in [
        format!("cat > big.py <<'END'\n{source}END"),
        format!("bash -lc \"cat > big.txt <<'END'\n{}END\"", "some text\n".repeat(40_000)),
        format!("git add {}", "src/some/file.py ".repeat(5_000)),
        "mkdir -p out && echo line >> out/a.txt\n".repeat(500),
        "for i in {1..5000}; do echo $i; done".to_owned(),
        nest(("for x in a b c d e f g h; do ", "; done"), 5),
    ] {
        let decision = judge(&named("coding"), &command);
        assert_eq!(decision.verdict, Verdict::Allow, "{}", decision.reason);
    }
}

#[test]
fn text_that_would_multiply_is_undecidable() {
    for command in [
        format!("git {}", "{a,b}".repeat(40)),
        "git {1..2000000000}".to_owned(),
        format!("git {},", "{".repeat(100_000)),
        format!("x=ab; {} git $x", "x=$x$x; ".repeat(60)),
        nest(("echo $((echo ", ") )"), 12).replace("((echo echo", "((echo"),
    ] {
        assert!(judge(&named("coding"), &command).undecidable, "{command:.60}");
    }
}
