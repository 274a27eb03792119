//! How programs read their arguments. For a program that is not here, any option may take a value and any operand may
//! be a path.

use std::{collections::HashMap, sync::LazyLock};

use super::{by_name, list_contains};

#[derive(Debug)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent columns of a table")]
pub struct Grammar {
    /// The programs that this describes. A subcommand is written `git:commit`.
    pub names: &'static str,
    /// Options that take no value.
    pub switches: &'static str,
    /// Options whose value is not a path.
    pub texts: &'static str,
    /// Options whose value may be a path.
    pub paths: &'static str,
    /// Options whose value is a file to write, as with a redirection.
    pub outputs: &'static str,
    /// Options that change the directory, each from where the last one led.
    pub chdir: &'static str,
    /// Options whose value is a command to run.
    pub commands: &'static str,
    /// Options that take a value only if it is attached.
    pub optional: &'static str,
    /// Options that make the program open files that no argument names.
    pub indirect: &'static str,
    /// Options besides `-r` that make the program enter directories, or `ALWAYS`.
    pub recursive: &'static str,
    /// Groups of options that mean the same.
    pub synonyms: &'static [&'static str],
    /// The characters that can start an option.
    pub option_signs: &'static str,
    /// Short options that are not listed take no value.
    pub lists_all_values: bool,
    /// `-name` is one option and not a cluster of letters.
    pub long_with_one_dash: bool,
    /// No option takes `--` as its value.
    pub dashes_always_end: bool,
    /// Every word after the first operand is an operand too, even if it starts with a dash.
    pub options_come_first: bool,
    /// Options after the first operand belong to that subcommand.
    pub has_subcommands: bool,
    pub operands: Operands,
}

/// What a program's operands, the arguments that are not options, stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operands {
    Unknown,
    Paths,
    Texts,
    Hosts,
    /// Files to write, as with a redirection.
    Outputs,
    /// A file to read, and then one to write.
    InputThenOutput,
    /// `name=value`, where the one that starts with `output` names a file to write.
    Settings {
        output: &'static str,
    },
    /// A pattern or a program, `unless` an option gives that, and then paths.
    TextThenPaths {
        unless: &'static str,
    },
    /// Tasks in any order.
    Goals,
    /// Tasks in any order, and `NAME=value`.
    GoalsAndVariables,
    /// Those of `find`.
    Expression,
}

impl Grammar {
    pub const UNKNOWN: Self = Self {
        names: "",
        switches: "",
        texts: "",
        paths: "",
        outputs: "",
        chdir: "",
        commands: "",
        optional: "",
        indirect: "",
        recursive: "",
        synonyms: &[],
        option_signs: "-",
        lists_all_values: false,
        long_with_one_dash: false,
        dashes_always_end: false,
        options_come_first: false,
        has_subcommands: false,
        operands: Operands::Unknown,
    };
    const FILES: Self = Self { lists_all_values: true, operands: Operands::Paths, ..Self::UNKNOWN };
    const COPY: Self = Self { paths: "-S -t --suffix --target-directory", ..Self::FILES };
    const GIT: Self = Self { outputs: "--output", ..Self::UNKNOWN };

    pub fn takes_value(&self, name: &str) -> bool {
        [self.texts, self.paths, self.outputs, self.commands].iter().any(|list| list_contains(list, name))
            && !list_contains(self.optional, name)
    }

    pub fn is_switch(&self, name: &str) -> bool {
        (self.lists_all_values && name.len() == 2 && !self.takes_value(name))
            || list_contains(self.switches, name)
            || list_contains(self.optional, name)
    }

    pub fn knows(&self, name: &str) -> bool {
        name == "--"
            || list_contains(self.switches, name)
            || list_contains(self.optional, name)
            || self.takes_value(name)
    }

    /// Whether a word with one dash is a single option, like Maven's `-pl`.
    pub fn is_long(&self, word: &str) -> bool {
        word.len() > 2 && self.knows(word)
    }
}

/// As the value of `recursive`: the program enters directories without being asked to.
pub const ALWAYS: &str = "*";
/// The actions of `find` that run a command.
pub const FIND_COMMANDS: &str = "-exec -execdir -ok -okdir";

pub fn find(program: &str, subcommand: &str) -> &'static Grammar {
    static INDEX: LazyLock<HashMap<(&str, &str), &Grammar>> = LazyLock::new(|| by_name(GRAMMARS, |entry| entry.names));
    INDEX.get(&(program, subcommand)).map_or(&Grammar::UNKNOWN, |grammar| *grammar)
}

const GRAMMARS: &[Grammar] = &[
    // Files and text.
    Grammar { names: "cat cd pushd rmdir unlink readlink cmp comm rev source", ..Grammar::FILES },
    Grammar {
        names: "echo printf seq tr sleep expr basename dirname which type",
        operands: Operands::Texts,
        ..Grammar::FILES
    },
    Grammar { names: "head tail", texts: "-n -c -s --lines --bytes --pid --sleep-interval", ..Grammar::FILES },
    Grammar { names: "ls", texts: "-I -T -w --ignore --hide --sort --time-style --format", ..Grammar::FILES },
    Grammar { names: "wc", paths: "--files0-from", indirect: "--files0-from", ..Grammar::FILES },
    Grammar {
        names: "du",
        texts: "-d -B -t --max-depth --exclude",
        paths: "-X --files0-from",
        indirect: "--files0-from",
        recursive: ALWAYS,
        ..Grammar::FILES
    },
    Grammar { names: "md5sum sha1sum sha256sum sha512sum", indirect: "-c --check", ..Grammar::FILES },
    Grammar { names: "cut", texts: "-b -c -d -f --delimiter --fields --output-delimiter", ..Grammar::FILES },
    Grammar { names: "stat", texts: "-c --format --printf", ..Grammar::FILES },
    Grammar {
        names: "uniq",
        texts: "-f -s -w --skip-fields --skip-chars --check-chars",
        operands: Operands::InputThenOutput,
        ..Grammar::FILES
    },
    Grammar {
        names: "xxd",
        texts: "-c -g -l -o -s -n -R -cols -groupsize -len -offset -seek -skip -name -a -b -C -d -e -E -i -p -r -u",
        // It has no clusters: a switch ignores the rest of its word, so `-ps` is `-p`.
        optional: "-a -b -C -d -e -E -i -p -r -u",
        options_come_first: true,
        operands: Operands::InputThenOutput,
        ..Grammar::FILES
    },
    Grammar { names: "tree", texts: "-L -P -I -H -T", outputs: "-o", recursive: ALWAYS, ..Grammar::FILES },
    Grammar { names: "shuf", texts: "-n -i", outputs: "-o --output", ..Grammar::FILES },
    Grammar { names: "mkdir", texts: "-m --mode", ..Grammar::FILES },
    Grammar { names: "touch", texts: "-d -t --date", paths: "-r --reference", ..Grammar::FILES },
    Grammar { names: "cp", recursive: "-a --archive", ..Grammar::COPY },
    Grammar { names: "mv", recursive: ALWAYS, ..Grammar::COPY },
    Grammar { names: "ln", ..Grammar::COPY },
    Grammar { names: "chmod chown chgrp", paths: "--reference", ..Grammar::FILES },
    Grammar { names: "tee", operands: Operands::Outputs, ..Grammar::FILES },
    Grammar { names: "dd", operands: Operands::Settings { output: "of=" }, ..Grammar::UNKNOWN },
    Grammar { names: "split", commands: "--filter", ..Grammar::UNKNOWN },
    Grammar { names: "zip", commands: "-TT --unzip-command", ..Grammar::UNKNOWN },
    Grammar { names: "man", commands: "-P -H --pager --html", ..Grammar::UNKNOWN },
    Grammar {
        names: "rm",
        switches: "--force --recursive --verbose --dir",
        synonyms: &["-r -R --recursive", "-f --force"],
        ..Grammar::FILES
    },
    Grammar {
        names: "sort",
        texts: "-k -t -S --key --field-separator",
        paths: "-T --files0-from",
        outputs: "-o --output",
        commands: "--compress-program",
        indirect: "--files0-from",
        ..Grammar::FILES
    },
    Grammar {
        names: "grep",
        texts: "-e -m -A -B -C -d -D --regexp --max-count --include --exclude --exclude-dir --label",
        paths: "-f --file --exclude-from",
        recursive: "-d --directories --dereference-recursive",
        operands: Operands::TextThenPaths { unless: "-e -f --regexp --file" },
        ..Grammar::FILES
    },
    Grammar {
        names: "rg",
        switches: "--files --pretty",
        texts: "-e -m -A -B -C -g -t -T -r -j -M -E -d --regexp --glob --iglob --type --type-not --replace --max-count",
        paths: "-f --file --ignore-file",
        commands: "--pre --hostname-bin",
        recursive: ALWAYS,
        operands: Operands::TextThenPaths { unless: "-e -f --regexp --file --files" },
        ..Grammar::FILES
    },
    Grammar {
        names: "fd",
        texts: "-e -t -d -E -S -c -j -o --extension --type --exclude --max-depth",
        commands: "-x -X --exec --exec-batch",
        recursive: ALWAYS,
        ..Grammar::FILES
    },
    Grammar {
        names: "sed",
        switches: "-n -E -r -s -u -z --quiet --silent --regexp-extended --separate --unbuffered --null-data --posix \
                   --debug --sandbox --follow-symlinks --version --help",
        texts: "-e -l --expression --line-length",
        paths: "-f --file",
        optional: "-i --in-place",
        synonyms: &["-i --in-place"],
        operands: Operands::TextThenPaths { unless: "-e -f --expression --file" },
        ..Grammar::FILES
    },
    Grammar {
        names: "awk",
        switches: "--version --help --posix --csv",
        texts: "-F -v -e --field-separator --assign --source",
        paths: "-f --file",
        operands: Operands::TextThenPaths { unless: "-e -f --source --file" },
        ..Grammar::FILES
    },
    Grammar {
        names: "find",
        texts: "-name -iname -path -ipath -wholename -iwholename -regex -iregex -regextype -lname -ilname -type -xtype \
                -size -perm -user -group -uid -gid -links -inum -maxdepth -mindepth -mtime -mmin -atime -amin -ctime \
                -cmin -newermt -newerat -newerct -used -fstype -printf -context -D",
        paths: "-newer -anewer -cnewer -samefile -files0-from",
        outputs: "-fprint -fprint0 -fprintf -fls",
        indirect: "-files0-from",
        recursive: ALWAYS,
        long_with_one_dash: true,
        operands: Operands::Expression,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "tar",
        switches: "-c -x -t -v -z -j -J -a -p --checkpoint",
        texts: "--exclude --strip-components",
        paths: "-f -C -T -X --file --directory --files-from",
        commands: "-I -F --to-command --use-compress-program --checkpoint-action --rsh-command --rmt-command \
                   --info-script --new-volume-script",
        indirect: "-T -P --files-from --absolute-names",
        recursive: ALWAYS,
        ..Grammar::UNKNOWN
    },
    // Networks.
    Grammar {
        names: "curl",
        texts: "-X -H -d -u -m -w -A -e -F -b --request --header --data --data-raw --json --max-time --retry",
        paths: "-o -T -K --output --upload-file --config",
        operands: Operands::Hosts,
        ..Grammar::UNKNOWN
    },
    Grammar { names: "wget", paths: "-O -o -P -i", operands: Operands::Hosts, ..Grammar::UNKNOWN },
    Grammar {
        names: "ssh nc ncat telnet ping dig nslookup host ftp sftp",
        operands: Operands::Hosts,
        ..Grammar::UNKNOWN
    },
    Grammar { names: "rsync", commands: "-e --rsh", recursive: "-a --archive", ..Grammar::UNKNOWN },
    // Git.
    Grammar {
        names: "git",
        switches: "-p -P --paginate --no-pager --bare --no-replace-objects --literal-pathspecs --no-optional-locks \
                   --version --help",
        texts: "-c --namespace",
        paths: "-C --git-dir --work-tree",
        chdir: "-C",
        commands: "--config-env --exec-path",
        optional: "--exec-path",
        has_subcommands: true,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "git:log git:show git:diff git:shortlog git:whatchanged git:rev-list git:range-diff git:diff-tree \
                git:diff-index git:diff-files git:blame git:reflog git:format-patch",
        texts: "-S -G -L --grep --author --since --until",
        ..Grammar::GIT
    },
    Grammar { names: "git:archive", outputs: "-o --output", commands: "--exec", recursive: ALWAYS, ..Grammar::UNKNOWN },
    Grammar {
        names: "git:commit git:tag git:merge git:notes",
        texts: "-m --message",
        paths: "-F --file",
        ..Grammar::GIT
    },
    Grammar { names: "git:stash", switches: "-u -a -k -q -p", texts: "-m --message", ..Grammar::GIT },
    Grammar {
        names: "git:checkout",
        switches: "-f -q -t --quiet --track --detach",
        texts: "-b -B --orphan",
        ..Grammar::GIT
    },
    Grammar { names: "git:switch", switches: "-f -q -t -d", texts: "-c -C --create", ..Grammar::GIT },
    Grammar { names: "git:restore", switches: "-S -W -q --staged --worktree", texts: "-s --source", ..Grammar::GIT },
    Grammar { names: "git:branch", texts: "-u --sort --format", lists_all_values: true, ..Grammar::GIT },
    Grammar { names: "git:clean", texts: "-e --exclude", synonyms: &["-f --force", "-n --dry-run"], ..Grammar::FILES },
    Grammar {
        names: "git:grep",
        texts: "-e -A -B -C -m",
        paths: "-f",
        commands: "-O --open-files-in-pager",
        optional: "-O --open-files-in-pager",
        recursive: ALWAYS,
        operands: Operands::TextThenPaths { unless: "-e -f" },
        ..Grammar::FILES
    },
    Grammar {
        names: "git:rebase",
        texts: "-s -X --onto",
        commands: "-x --exec",
        lists_all_values: true,
        ..Grammar::GIT
    },
    Grammar { names: "git:difftool", commands: "-x --extcmd", ..Grammar::GIT },
    Grammar {
        names: "git:filter-branch",
        commands: "--setup --env-filter --tree-filter --index-filter --parent-filter --msg-filter --commit-filter \
                   --tag-name-filter",
        ..Grammar::GIT
    },
    Grammar {
        names: "git:clone",
        commands: "-u -c --upload-pack --config",
        texts: "-b -o --branch --depth",
        ..Grammar::GIT
    },
    Grammar { names: "git:fetch git:pull git:ls-remote", commands: "--upload-pack", ..Grammar::GIT },
    Grammar {
        names: "git:push",
        texts: "-o --push-option --repo",
        commands: "--receive-pack --exec",
        synonyms: &["-f --force", "-n --dry-run", "-d --delete"],
        lists_all_values: true,
        ..Grammar::GIT
    },
    // Toolchains.
    Grammar {
        names: "make",
        texts: "-j -l -O",
        paths: "-C -f -I -o -W --directory --file --makefile",
        commands: "-E --eval",
        optional: "-j -l -O",
        lists_all_values: true,
        operands: Operands::GoalsAndVariables,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "mvn",
        switches: "-q -B -o -U -X -e -am -ntp",
        texts: "-D -P -T -pl -rf --projects",
        paths: "-f -s --file",
        operands: Operands::Goals,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "gradle",
        switches: "-q -i -s --no-daemon --offline",
        texts: "-D -P -x --tests --exclude-task",
        paths: "-p --project-dir",
        operands: Operands::Goals,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "cargo",
        switches: "-q -v --quiet --verbose --locked --offline --frozen",
        texts: "-Z -p --color --package",
        paths: "-C --manifest-path",
        commands: "--config",
        dashes_always_end: true,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "cmake",
        commands: "-E",
        lists_all_values: true,
        texts: "-D -G -U",
        paths: "-S -B -C -P",
        ..Grammar::UNKNOWN
    },
    Grammar { names: "gcc g++ cc c++", commands: "-wrapper", long_with_one_dash: true, ..Grammar::UNKNOWN },
    Grammar { names: "just", commands: "-c --command --shell", ..Grammar::UNKNOWN },
    Grammar { names: "rake", commands: "-e -p -E --execute --execute-print --execute-continue", ..Grammar::UNKNOWN },
    Grammar { names: "go", paths: "-C", long_with_one_dash: true, has_subcommands: true, ..Grammar::UNKNOWN },
    Grammar {
        names: "go:build go:test go:run go:vet go:install go:list go:generate",
        switches: "-v -race",
        texts: "-run -bench -tags -ldflags",
        commands: "-exec -toolexec -vettool",
        long_with_one_dash: true,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "npm",
        switches: "-s -q -g -ws --silent --quiet --global --workspaces --if-present",
        texts: "-w --workspace --loglevel",
        paths: "-C --prefix",
        commands: "--script-shell --node-options",
        dashes_always_end: true,
        ..Grammar::UNKNOWN
    },
    Grammar {
        names: "pnpm",
        switches: "-s -r -w --silent --recursive --workspace-root --parallel",
        texts: "-F --filter",
        paths: "-C --dir",
        ..Grammar::UNKNOWN
    },
    Grammar { names: "yarn", switches: "-s --silent", paths: "--cwd", ..Grammar::UNKNOWN },
    Grammar { names: "pip uv poetry", switches: "-q -v --quiet --verbose --offline --no-cache", ..Grammar::UNKNOWN },
    Grammar { names: "python pypy", switches: "-m -u -B -E -I -O -s -S -q", texts: "-c -W -X", ..Grammar::UNKNOWN },
];
