//! Seeded scripts for the differential test. They name only stand-ins, builtins and wrappers, and only relative paths.

/// Programs that record how they were run. `no` fails, `say` prints its arguments, and `eat` records its stdin too.
pub const STAND_INS: [&str; 5] = ["ok", "no", "run", "say", "eat"];

const WORDS: &[&str] = &[
    "a",
    "b",
    "-f",
    "--long=a",
    "'a b'",
    "\"a b\"",
    "a\\ b",
    "''",
    "'$(run q)'",
    "\"\\$(run q)\"",
    "\\`run\\`",
    "\"'\"",
    "'\"'",
    "'\\'",
    "\\\\",
    "a#b",
    "\\#",
    "'a;run q'",
    "\\;",
    "a=b",
    "$'a\\tb'",
    "$'\\x61\\''",
    "'é'",
    "'a\nb'",
    "{a,b}",
    "a{1..2}",
    "{a}",
    "\\{a,b}",
    "*.txt",
    "'*'",
    "d/?.txt",
    "[ab].txt",
    "[",
    "]",
    "!",
    "if",
    "}",
    "a$",
    "~",
    "~/a",
    "\\~",
    "a~",
    "$x",
    "\"$x\"",
    "${y}",
    "\"a${y}b\"",
    "a$x",
    "$x$y",
    "$1",
    "\"$@\"",
    "$@",
    "\"$*\"",
    "$#",
    "${#x}",
    "$z",
    "\"$z\"",
    "${z:-a b}",
    "\"${z:-'a'}\"",
    "\"${z:-\\$(run q)}\"",
    "${z:-'$(run q)'}",
    "\"${x:+\"$y\"}\"",
    "${z:=a}",
    "${x%.txt}",
    "\"${x#a}\"",
    "\"${x/a/'}'}\"",
    "${x%%\\**}",
    "\"${x:1:2}\"",
    "$((1 + 2))",
    "$((n * 2))",
    "$((n += 1))",
    "\"${list[@]}\"",
    "${list[1]}",
    "\"$PWD\"",
];
const VALUES: &[&str] = &[
    "a",
    "b",
    "'a b'",
    "run",
    "'run q'",
    "a.txt",
    "'*.txt'",
    "''",
    "$y",
    "\"$x\"b",
    "-f",
    "'a[$(run q)]'",
    "d",
    "~/a",
];
const WRAPPERS: &[&str] = &[
    "env",
    "env x=e",
    "env -u y",
    "env -C d",
    "nice",
    "nice -n 1",
    "timeout 9",
    "timeout -s KILL 9",
    "command",
    "say a b | xargs",
    "say a | xargs -I{}",
    "x=p",
    "y=p x=$y",
];
const REDIRECTS: &[&str] =
    &["> out1", ">> out2", "2>&1", "> d/out3", "< a.txt", "< missing", "&> out4", ">\"out$n\"", "> /dev/null"];
const NOISE: &[&str] = &[
    "'", "\"", "\\", "`", "$", "$(", "(", ")", "{", "}", "#", " #", ";", "&", "|", "\n", "\\\n", " ", "<<", "<", "${",
    "$'", "=", "*", "E\n", " run q ", "[", "]", "!", "\t", "\r",
];

pub struct Generator {
    state: u64,
    functions: usize,
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "'\\''"))
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { state: seed, functions: 0 }
    }

    /// The high bits of a linear congruential generator, after a multiplication that spreads nearby seeds.
    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        usize::try_from((self.state ^ self.state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40).unwrap() % bound
    }

    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.below(choices.len())]
    }

    pub fn script(&mut self) -> String {
        let list = if self.below(4) == 0 { "list=(a 'b c'); " } else { "" };
        format!("x=a; y=b; n=1; {list}{}", self.list(3))
    }

    /// The script with a few characters added or lost, which is where parsers part ways.
    pub fn damaged(&mut self, script: &str) -> String {
        let mut pieces: Vec<String> = script.chars().map(String::from).collect();
        for _ in 0..=self.below(2) {
            let at = self.below(pieces.len());
            pieces[at] = if self.below(3) == 0 { String::new() } else { format!("{}{}", self.pick(NOISE), pieces[at]) };
        }
        pieces.concat()
    }

    fn list(&mut self, depth: usize) -> String {
        let mut text = self.command(depth);
        for _ in 0..self.below(3) {
            text += self.pick(&["; ", "; ", "\n", " && ", " || ", " | ", " & wait; ", " # run q\n", " &&\n"]);
            text += &self.command(depth);
        }
        text
    }

    fn word(&mut self, depth: usize) -> String {
        match self.below(if depth == 0 { 1 } else { 30 }) {
            24 => format!("$( {})", self.list(depth - 1)),
            25 => format!("\"a$( {})\"", self.list(depth - 1)),
            26 => format!("$(say {})", self.word(depth - 1)),
            27 => format!("`say {}`", self.pick(&["a", "$x", "'a b'", "\\`run q\\`"])),
            28 => format!("\"${{z:-$( {})}}\"", self.simple(depth - 1)),
            29 => format!("{}{}", self.pick(WORDS), self.pick(&["'a'", "\"$y\"", "\\ ", "\"\""])),
            _ => self.pick(WORDS).to_owned(),
        }
    }

    fn words(&mut self, depth: usize) -> String {
        (0..self.below(4)).map(|_| [" ".to_owned(), self.word(depth)].concat()).collect()
    }

    fn simple(&mut self, depth: usize) -> String {
        let program = self.pick(&["ok", "ok", "no", "run", "r'u'n", "\\run", "\"ok\""]);
        format!("{program}{}", self.words(depth))
    }

    fn command(&mut self, depth: usize) -> String {
        let variable = self.pick(&["x", "y"]);
        match self.below(if depth == 0 { 16 } else { 36 }) {
            0..=4 => self.simple(depth),
            5 | 6 => format!("{variable}{}{}", self.pick(&["=", "=", "+="]), self.pick(VALUES)),
            7 => {
                format!("{} {variable}={}", self.pick(&["export", "export", "declare", "readonly"]), self.pick(VALUES))
            }
            8 => self
                .pick(&[
                    "cd d",
                    "cd missing",
                    "unset x",
                    "set -- a 'b c'",
                    "shift",
                    "export y",
                    "read x <<< r",
                    "((n++))",
                ])
                .to_owned(),
            9 | 10 => format!("{} {}", self.pick(WRAPPERS), self.simple(depth)),
            11 => format!("{} {}", self.simple(depth), self.pick(REDIRECTS)),
            12 => format!("run \"${variable}\""),
            13 => format!("{{ x={}; $x a; }}", self.pick(&["run", "'run q'", "ok", "$(say run)"])),
            14 => format!(
                "find . -name a.txt {} run {} \\;",
                self.pick(&["-exec", "-execdir"]),
                self.pick(&["{}", "a{}", "a"])
            ),
            15 => {
                let body = self.pick(&[
                    "a $x",
                    "$(run q)",
                    "\\$(run q) `run r`",
                    "'$y' \"\\\"",
                    "EOF",
                    "a\\\nb",
                    "${z:-'a'}",
                    "\tE ",
                ]);
                format!("{{ eat <<{}\n{body}\nE\n}}", self.pick(&["E", "'E'", "-E", "\\E", " \"E\""]))
            }
            choice => self.compound(choice - 16, variable, depth - 1),
        }
    }

    fn compound(&mut self, choice: usize, variable: &str, depth: usize) -> String {
        let body = self.list(depth);
        match choice {
            0 | 1 => format!("( {body})"),
            2 | 3 => format!("{{ {body}; }} {}", self.pick(REDIRECTS)),
            4 | 5 => format!("if {}; then {body}; else {}; fi", self.command(0), self.command(depth)),
            6 | 7 => format!("for {variable} in{}; do {body}; done", self.words(0)),
            8 => format!(
                "for i in 1 2; do {body}; {} && {}; {}; done",
                self.simple(0),
                self.pick(&["break", "continue"]),
                self.command(0)
            ),
            9 => format!("say a | while read w; do {body}; done"),
            10 => format!(
                "case {} in a|b) {body} {} *) {};; esac",
                self.pick(&["a", "$x", "\"$y\""]),
                self.pick(&[";;", ";&"]),
                self.command(0)
            ),
            11 | 12 => {
                self.functions += 1;
                let name = format!("f{}", self.functions);
                let start = self.pick(&["", "local x=l; ", "no || return; "]);
                format!("{{ {name}() {{ {start}{body}; }}; {name}{}; }}", self.words(0))
            }
            13..=15 => format!(
                "{} {} _{}",
                self.pick(&["bash -c", "bash -c", "env x=e bash -c", "sh -c"]),
                quoted(&body),
                self.words(0)
            ),
            16 => format!("eval {}", quoted(&body)),
            17 => format!(
                "[[ {} ]]",
                self.pick(&["$x == a*", "-n $(run q)", "$y =~ ^(a|b)$", "! $x < b && $n -eq 1", "$x -eq 0"])
            ),
            18 => format!("ok < <( {body})"),
            _ => format!("{{ ! {}; }}", self.simple(depth)),
        }
    }
}
