//! The generated parts of the manual. `UPDATE_DOCS=1` rewrites them instead of checking them.

use std::{env, fmt::Write, fs, path::Path};

use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use tallybox::pb;

#[test]
fn the_settings_page_lists_every_setting() {
    let mut text = String::new();
    let mut heading = None;
    for arg in tallybox::cli::command().get_arguments() {
        if heading != arg.get_help_heading() {
            heading = arg.get_help_heading();
            let title = heading.unwrap();
            write!(
                text,
                "\n## {title}\n\n| Setting | Default | Meaning |\n|---|---|---|\n"
            )
            .unwrap();
        }
        let default = arg.get_default_values().first();
        let default = default.map(|value| format!("`{}`", value.display()));
        let mut help = arg.get_help().unwrap().to_string();
        let choices = arg.get_possible_values();
        if !choices.is_empty() && arg.get_action().takes_values() {
            let names: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            write!(help, ": {}", names.join(" or ")).unwrap();
        }
        writeln!(
            text,
            "| `{}` | {} | {help} |",
            arg.get_id(),
            default.unwrap_or_default()
        )
        .unwrap();
    }
    assert_current("settings.md", &[("settings", text)]);
}

#[test]
fn the_api_page_lists_every_rpc_and_error_reason() {
    assert_current("api.md", &[("rpcs", rpcs()), ("reasons", reasons())]);
}

fn rpcs() -> String {
    const SERVICE: i32 = 6;
    let file = proto_file("service.proto");
    let mut text = String::from("\n| RPC | What it does |\n|---|---|\n");
    for (service, service_index) in file.service.iter().zip(0..) {
        for (method, index) in service.method.iter().zip(0..) {
            let comment = comment(&file, SERVICE, service_index, index);
            let name = match service.name() {
                "CacheService" => method.name().to_owned(),
                other => format!("{other}/{}", method.name()),
            };
            writeln!(text, "| {name} | {comment} |").unwrap();
        }
    }
    text
}

fn reasons() -> String {
    const ENUM: i32 = 5;
    let file = proto_file("errors.proto");
    let mut text = String::from("\n| Reason | Code | When |\n|---|---|---|\n");
    for (value, index) in file.enum_type[0].value.iter().zip(0..).skip(1) {
        let comment = comment(&file, ENUM, 0, index);
        let (code, when) = comment.split_once(". ").unwrap();
        let reason = value.name().trim_start_matches("ERROR_REASON_");
        writeln!(text, "| `{reason}` | {code} | {when} |").unwrap();
    }
    text
}

fn proto_file(name: &str) -> FileDescriptorProto {
    let mut files = FileDescriptorSet::decode(pb::DESCRIPTORS)
        .unwrap()
        .file
        .into_iter();
    files
        .find(|file| file.name() == format!("tallybox/v1/{name}"))
        .unwrap()
}

/// The comment on a method of a service, or on a value of an enum, on one line.
fn comment(file: &FileDescriptorProto, kind: i32, parent: i32, member: i32) -> String {
    const MEMBERS: i32 = 2;
    let mut locations = file.source_code_info.as_ref().unwrap().location.iter();
    let location = locations.find(|location| location.path == [kind, parent, MEMBERS, member]);
    let words: Vec<_> = location
        .unwrap()
        .leading_comments()
        .split_whitespace()
        .collect();
    words.join(" ")
}

fn assert_current(page: &str, parts: &[(&str, String)]) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("docs")
        .join(page);
    let written = fs::read_to_string(&path).unwrap();
    let mut current = written.clone();
    for (name, text) in parts {
        let marker = format!("<!-- generated: {name} -->\n");
        let start = current.find(&marker).unwrap() + marker.len();
        let end = start + current[start..].find("<!-- end -->").unwrap();
        current.replace_range(start..end, &format!("{text}\n"));
    }
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, current).unwrap();
    } else {
        assert!(
            written == current,
            "docs/{page} is out of date; run `UPDATE_DOCS=1 make test`"
        );
    }
}
