//! The preprocessor that WGSL lacks.
//!
//! A directive has a line to itself, and may be indented:
//!
//! - `#include "path"` inserts a file, unless it has been inserted before.
//! - `#if NAME` or `#if !NAME`, an optional `#else`, and `#end` keep lines by whether a constant is 0.
//! - `#for name COUNT` and `#end` repeat lines, with `$name` replaced by each number below a literal or a constant.
//!   That unrolls a loop for certain, and keeps variables such as `sum_$name` in registers. The replacement is textual,
//!   so the name of an outer loop must not begin that of an inner one.
//!
//! The files are the crate's own, so a malformed one is a bug, and panics.

use super::constants::Constants;

/// The path and the text of a file.
pub type File = (&'static str, &'static str);

/// Returns the text of the file at `path`, with every directive resolved.
pub fn preprocess(path: &str, files: &[File], constants: &Constants) -> String {
    let mut preprocessor = Preprocessor { files, constants, included: Vec::new(), output: String::new() };
    preprocessor.include(path);
    preprocessor.output
}

struct Preprocessor<'a> {
    files: &'a [File],
    constants: &'a Constants,
    included: Vec<&'static str>,
    output: String,
}

impl Preprocessor<'_> {
    fn include(&mut self, wanted_path: &str) {
        let Some(&(path, text)) = self.files.iter().find(|(path, _)| *path == wanted_path) else {
            panic!("there is no file {wanted_path}");
        };
        if !self.included.contains(&path) {
            self.included.push(path);
            self.process(text);
        }
    }

    fn process(&mut self, text: &str) {
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            let Some(directive) = line.trim_start().strip_prefix('#') else {
                self.output.extend([line, "\n"]);
                continue;
            };
            match directive.split(' ').collect::<Vec<_>>()[..] {
                ["include", quoted_path] => self.include(quoted_path.trim_matches('"')),
                ["if", condition] => {
                    let body = Body::take(&mut lines);
                    self.process(if self.holds(condition) { &body.before_else } else { &body.after_else });
                }
                ["for", name, count] => {
                    let body = Body::take(&mut lines);
                    let placeholder = format!("${name}");
                    for index in 0..self.value_of(count) {
                        self.process(&body.before_else.replace(&placeholder, &index.to_string()));
                    }
                }
                _ => panic!("there is no directive #{directive}"),
            }
        }
    }

    fn holds(&self, condition: &str) -> bool {
        match condition.strip_prefix('!') {
            Some(name) => self.value_of(name) == 0,
            None => self.value_of(condition) != 0,
        }
    }

    /// `word` is a literal, or the name of a constant.
    fn value_of(&self, word: &str) -> usize {
        let value = word.parse().ok().or_else(|| self.constants.get(word));
        value.unwrap_or_else(|| panic!("there is no constant {word}"))
    }
}

/// The lines between an `#if` or a `#for` and its `#end`.
#[derive(Default)]
struct Body {
    before_else: String,
    after_else: String,
}

impl Body {
    /// Takes the lines up to the matching `#end`. Nested directives stay in them, unresolved.
    fn take(lines: &mut std::str::Lines) -> Self {
        let mut body = Self::default();
        let mut is_after_else = false;
        let mut depth = 0;
        for line in lines {
            match line.split_whitespace().next() {
                Some("#end") if depth == 0 => return body,
                Some("#else") if depth == 0 => {
                    is_after_else = true;
                    continue;
                }
                Some("#end") => depth -= 1,
                Some("#if" | "#for") => depth += 1,
                _ => {}
            }
            let branch = if is_after_else { &mut body.after_else } else { &mut body.before_else };
            branch.extend([line, "\n"]);
        }
        panic!("an #if or a #for has no #end");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_nest_and_may_be_indented() {
        let text = "#for i COUNT\n  #if !OFF\n    #for j 2\n$i$j\n    #end\n  #else\nno\n  #end\n#end\nlast";
        let mut constants = Constants::default();
        constants.define("COUNT", 2_usize);
        constants.define("OFF", false);
        assert_eq!(preprocess("main", &[("main", text)], &constants), "00\n01\n10\n11\nlast\n");
    }

    #[test]
    fn a_file_is_included_once_and_only_from_lines_that_are_kept() {
        let main = "#include \"a\"\n#include \"b\"\n#if 0\n#include \"missing\"\n#end\nmain";
        let files = [("main", main), ("a", "#include \"b\"\na"), ("b", "b")];
        assert_eq!(preprocess("main", &files, &Constants::default()), "b\na\nmain\n");
    }

    #[test]
    #[should_panic(expected = "has no #end")]
    fn a_directive_that_is_not_closed_is_a_bug() {
        preprocess("main", &[("main", "#if 1\n#for i 2\n#end\n")], &Constants::default());
    }
}
