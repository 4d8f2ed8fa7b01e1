//! Regular expressions for the `format`s of strings that the token masks enforce.

/// The pattern for a whole string of this format, if it is known.
pub(super) fn pattern(format: &str) -> Option<String> {
    let body = match format {
        "date" => date(),
        "time" => time(),
        "date-time" => format!("({})[tT]{}", date(), time()),
        "duration" => duration(),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        "hostname" => hostname(),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "email" => email(),
        "uri" => uri(),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

/// A date that exists: 29 February only in a leap year.
fn date() -> String {
    let any_year = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    format!("[0-9]{{4}}-({any_year})|([0-9]{{2}}{multiple_of_four}|({multiple_of_four}|00)00)-02-29")
}

/// A time with its zone. A leap second is allowed only in UTC.
fn time() -> String {
    let clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let fraction = r"(\.[0-9]+)?";
    format!("({clock}:[0-5][0-9]{fraction}([zZ]|[+-]{clock})|23:59:60{fraction}([zZ]|[+-]00:00))")
}

/// RFC 3339 lets no unit be skipped between two others.
fn duration() -> String {
    let units = |[a, b, c]: [char; 3]| format!("([0-9]+{a}([0-9]+{b}([0-9]+{c})?)?|[0-9]+{b}([0-9]+{c})?|[0-9]+{c})");
    let date = units(['Y', 'M', 'D']);
    let time = units(['H', 'M', 'S']);
    format!("P({date}(T{time})?|T{time}|[0-9]+W)")
}

fn hostname() -> String {
    let label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
    format!(r"{label}(\.{label})*")
}

fn ipv4() -> String {
    let byte = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    format!(r"{byte}(\.{byte}){{3}}")
}

/// Eight groups, of which `::` stands for at least one, and an IPv4 address for the last two.
fn ipv6() -> String {
    let group = "[0-9a-fA-F]{1,4}";
    let ipv4 = ipv4();
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{ipv4})")];
    for groups_before in 0..8 {
        let head = vec![group; groups_before].join(":");
        let max_after = 7 - groups_before;
        forms.push(format!("{head}::"));
        if max_after >= 1 {
            forms.push(format!("{head}::({group}:){{0,{}}}{group}", max_after - 1));
        }
        if max_after >= 2 {
            forms.push(format!("{head}::({group}:){{0,{}}}{ipv4}", max_after - 2));
        }
    }
    forms.join("|")
}

fn email() -> String {
    let atom = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+";
    format!(r"{atom}(\.{atom})*@({}|\[{}\])", hostname(), ipv4())
}

/// An absolute URI, by the grammar of RFC 3986.
fn uri() -> String {
    let character = |more: &str| format!("([a-zA-Z0-9._~!$&'()*+,;={more}-]|%[0-9a-fA-F]{{2}})");
    let segment = character(":@");
    let query = character(":@/?");
    let authority = format!(r"({}*@)?(\[({})\]|{}*)(:[0-9]*)?", character(":"), ipv6(), character(""));
    let path = format!("//{authority}(/{segment}*)*|/?({segment}+(/{segment}*)*)?");
    format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:({path})(\?{query}*)?(#{query}*)?")
}
