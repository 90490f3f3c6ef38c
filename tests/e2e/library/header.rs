//! Generates `phoenix.h` from the `pub` items in `lib/src/api`, as rustfmt lays them out.
//!
//! A constant becomes a macro, a `repr(C)` type is spelled out, any other struct is opaque, and
//! `PublicKey` is named `phoenix_public_key`.

use std::{env, fs};

use crate::harness::checkout;

#[test]
fn the_committed_header_is_current() {
    let (path, header) = (checkout("lib/include/phoenix.h"), generate());
    if env::var_os("WRITE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let advice = "run: WRITE_HEADER=1 scripts/test --test e2e library::header";
    assert!(fs::read_to_string(path).unwrap() == header, "{advice}");
}

fn generate() -> String {
    let read = |name| fs::read_to_string(checkout(&format!("lib/src/api/{name}.rs"))).unwrap();
    let index = read("mod");
    let mut names: Vec<_> =
        index.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')).collect();
    names.sort_by_key(|&name| name != "status");
    let sections: String = names.into_iter().map(|name| section(&read(name))).collect();
    format!(
        "// libphoenix. Generated from lib/src/api: do not edit.\n//\n{}\n\
         #ifndef PHOENIX_H\n#define PHOENIX_H\n\n\
         #include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n\n\
         #ifdef __cplusplus\nextern \"C\" {{\n#endif\n\
         {sections}\n#ifdef __cplusplus\n}}\n#endif\n\n#endif\n",
        introduction(&index)
    )
}

fn introduction(source: &str) -> String {
    source.lines().filter_map(|line| Some(format!("//{}\n", line.strip_prefix("//!")?))).collect()
}

fn section(source: &str) -> String {
    let mut header = format!("\n// {}\n{}", "-".repeat(97), introduction(source));
    let (mut comment, mut spelled_out) = (String::new(), false);
    let mut lines = source.lines();
    while let Some(line) = lines.next() {
        if let Some(words) = line.strip_prefix("///") {
            comment += &format!("//{words}\n");
        } else if line.starts_with("#[") {
            spelled_out |= line == "#[repr(C)]";
        } else {
            if line.starts_with("pub ") {
                let item = item(line, spelled_out, &mut lines);
                let is_listed = comment.is_empty() && item.starts_with("#define");
                header += &format!("{}{comment}{item}\n", if is_listed { "" } else { "\n" });
            }
            (comment, spelled_out) = (String::new(), false);
        }
    }
    header
}

fn item<'a>(line: &str, spelled_out: bool, rest: &mut impl Iterator<Item = &'a str>) -> String {
    let words: Vec<_> = line.split([' ', ':', '(', ';']).filter(|word| !word.is_empty()).collect();
    match words[1] {
        "const" => format!("#define {} {}", words[2], words[5..].join(" ").replace('_', "")),
        kind @ ("struct" | "enum") => {
            let name = c_type(words[2]);
            if !spelled_out {
                return format!("typedef struct {name} {name};");
            }
            let members: String = rest.take_while(|&line| line != "}").map(member).collect();
            format!("typedef {kind} {name} {{\n{members}}} {name};")
        }
        _ => {
            let mut signature = line.to_owned();
            while !signature.ends_with('{') {
                signature += rest.next().unwrap().trim();
            }
            function(signature.split_once("extern \"C\" fn ").expect(line).1)
        }
    }
}

fn member(line: &str) -> String {
    let line = line.trim();
    if let Some(words) = line.strip_prefix("///") {
        format!("    //{words}\n")
    } else if let Some(field) = line.strip_prefix("pub ") {
        format!("    {};\n", declaration(field.trim_end_matches(',')))
    } else {
        let (variant, value) = line.split_once(' ').unwrap();
        format!("    {} {value}\n", c_type(variant).to_uppercase())
    }
}

fn function(signature: &str) -> String {
    let (name, rest) = signature.split_once('(').unwrap();
    let (parameters, result) = rest.rsplit_once(')').unwrap();
    let result = result.trim_end_matches('{').trim().strip_prefix("-> ").unwrap_or("c_void");
    let start = declaration(&format!("{name}: {result}"));
    let parameters = parameters.split(',').map(str::trim).filter(|text| !text.is_empty());
    match &parameters.map(declaration).collect::<Vec<_>>()[..] {
        [] => format!("{start}(void);"),
        all if start.len() + all.join(", ").len() < 98 => format!("{start}({});", all.join(", ")),
        all => format!("{start}(\n    {});", all.join(",\n    ")),
    }
}

/// `name: Type`, as C writes it.
fn declaration(binding: &str) -> String {
    let (name, rust) = binding.split_once(": ").unwrap();
    if let Some((element, length)) = rust.strip_prefix('[').and_then(|rest| rest.split_once("; ")) {
        return format!("{} {name}[{length}", c_type(element));
    }
    format!("{} {name}", c_type(rust)).replace("* ", "*")
}

fn c_type(rust: &str) -> String {
    match (rust, rust.split_once(' ')) {
        (_, Some(("*const", target))) => format!("const {} *", c_type(target)),
        (_, Some(("*mut", target))) => format!("{} *", c_type(target)),
        ("usize", _) => "size_t".into(),
        ("bool" | "c_char" | "c_int" | "c_void", _) => rust.trim_start_matches("c_").into(),
        ("u8" | "u16" | "u32" | "u64", _) => format!("uint{}_t", &rust[1..]),
        ("i32" | "i64", _) => format!("int{}_t", &rust[1..]),
        _ => {
            assert!(rust.starts_with(char::is_uppercase), "C has no type for {rust}");
            rust.chars().fold("phoenix".to_owned(), |name, letter| {
                name + if letter.is_uppercase() { "_" } else { "" }
                    + &letter.to_lowercase().to_string()
            })
        }
    }
}
