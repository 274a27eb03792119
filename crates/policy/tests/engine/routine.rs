/// The commands in `routine.txt`: one to a line, where a line that starts with a tab continues the one before.
pub fn commands() -> Vec<String> {
    let joined = include_str!("../cases/routine.txt").replace("\n\t", "\0");
    let lines = joined.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.replace('\0', "\n")).collect()
}
