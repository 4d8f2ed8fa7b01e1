//! The two directives that WGSL lacks.
//!
//! `#if NAME` (or `!NAME`) … `#else` … `#end` keeps lines by a constant. `#for i COUNT` … `#end` repeats lines, with `$i`
//! replaced by each number below a count or a constant: that unrolls a loop for certain, and keeps its variables in
//! registers.

/// Templates are the crate's own, so a malformed one is a bug and panics.
pub fn expand(template: &str, constants: &[(&str, usize)], out: &mut String) {
    let value = |name: &str| {
        let known = constants.iter().find(|(known, _)| *known == name).map(|(_, value)| *value);
        known.or(name.parse().ok()).unwrap_or_else(|| panic!("no constant {name}"))
    };
    let mut lines = template.lines();
    while let Some(line) = lines.next() {
        let Some(directive) = line.strip_prefix('#') else {
            out.extend([line, "\n"]);
            continue;
        };
        let (mut branches, mut branch, mut depth) = ([String::new(), String::new()], 0, 0);
        for line in lines.by_ref() {
            match line {
                "#end" if depth == 0 => break,
                "#else" if depth == 0 => branch = 1,
                _ => {
                    depth += i32::from(line.starts_with("#if") || line.starts_with("#for")) - i32::from(line == "#end");
                    branches[branch].extend([line, "\n"]);
                }
            }
        }
        match directive.split(' ').collect::<Vec<_>>()[..] {
            ["if", name] => {
                let holds = name.strip_prefix('!').map_or_else(|| value(name) != 0, |name| value(name) == 0);
                expand(&branches[usize::from(!holds)], constants, out);
            }
            ["for", name, count] => {
                (0..value(count))
                    .for_each(|i| expand(&branches[0].replace(&format!("${name}"), &i.to_string()), constants, out));
            }
            _ => panic!("no directive {line}"),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn directives_nest() {
        let mut out = String::new();
        super::expand(
            "#for i N\n#if !OFF\n#for j 2\n$i$j\n#end\n#else\nno\n#end\n#end\nlast",
            &[("N", 2), ("OFF", 0)],
            &mut out,
        );
        assert_eq!(out, "00\n01\n10\n11\nlast\n");
    }
}
