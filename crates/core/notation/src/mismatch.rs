//! serde's complaints about a value's type, in the words of someone who writes TOML.

/// `key` is the one that the value belongs to. The value is left out, because it may be a secret.
pub(crate) fn explain(message: &str, key: Option<&str>) -> Option<String> {
    let wrong_type = message.strip_prefix("invalid type: ");
    let rest = wrong_type.or_else(|| message.strip_prefix("invalid value: "))?;
    let (found, expected) = rest.rsplit_once(", expected ")?;
    let subject = key.map_or("this value".into(), |key| format!("`{key}`"));
    let wanted = wanted(expected);
    if wrong_type.is_none() {
        return Some(format!("{subject} must be {wanted}"));
    }
    let kinds = [
        ("string", "text in quotes"),
        ("integer", "a number"),
        ("floating point", "a number with a point"),
        ("boolean", "true or false"),
        ("sequence", "a list"),
        ("map", "a table"),
    ];
    Some(match kinds.iter().find(|(start, _)| found.starts_with(start)) {
        Some((_, kind)) => format!("{subject} must be {wanted}, not {kind}"),
        None => format!("{subject} must be {wanted}"),
    })
}

/// Our own types already describe themselves in plain words.
fn wanted(expected: &str) -> String {
    let nonzero = expected.strip_prefix("a nonzero ");
    let least = u8::from(nonzero.is_some());
    let up_to = |most: u32| format!("a whole number from {least} to {most}");
    match nonzero.unwrap_or(expected) {
        "u8" => up_to(u8::MAX.into()),
        "u16" => up_to(u16::MAX.into()),
        "u32" => up_to(u32::MAX),
        "u64" | "usize" => format!("a whole number, {least} or more"),
        "i8" | "i16" | "i32" | "i64" | "isize" => "a whole number".into(),
        "f32" | "f64" => "a number".into(),
        "a boolean" => "true or false".into(),
        "a string" | "a borrowed string" => "text in quotes".into(),
        "path string" => "a path in quotes".into(),
        "a sequence" => "a list".into(),
        "a value or a list of values" => "text in quotes, a table or a list".into(),
        other if other == "a map" || other.starts_with("struct ") => "a table".into(),
        other => other.into(),
    }
}
