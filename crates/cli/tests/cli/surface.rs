//! The flags, the routes and the Rust API, against their records in `tests/released`.

use crate::support::*;
use quote::{ToTokens, quote};
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use syn::{Attribute, ImplItem, Item, TraitItem, Type, UseTree, Visibility};

type Lines = BTreeSet<String>;

fn assert_recorded(name: &str, found: Lines) {
    let recorded = fs::read_to_string(fixture("../released").join(name)).unwrap_or_default();
    let recorded: Lines = recorded.lines().map(String::from).collect();
    let present = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&present, found.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    let (gone, new) = (Vec::from_iter(recorded.difference(&found)), Vec::from_iter(found.difference(&recorded)));
    assert!(gone.is_empty(), "these have gone or changed, which breaks programs: {gone:#?}");
    assert!(new.is_empty(), "copy {} to tests/released, to record {new:#?}", present.display());
}

fn in_crates(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn add_flags(words: &[&str], found: &mut Lines) {
    let (help, _) = Command::new(env!("CARGO_BIN_EXE_lowbeam")).args(words).arg("-h").succeeds();
    let command = [&["lowbeam"], words].concat().join(" ");
    for section in help.split("\n\n") {
        let entries = section.lines().skip(1).filter(|line| line.starts_with("  "));
        for entry in entries.filter_map(|line| line.trim().split("  ").next()) {
            // The options of `cluster` are recorded with the Python package's names.
            if section.starts_with("Commands:") && !["help", "cluster"].contains(&entry) {
                add_flags(&[words, &[entry]].concat(), found);
            } else if entry.starts_with(['-', '<', '[']) {
                found.insert(format!("{command} {entry}"));
            }
        }
    }
}

#[test]
fn the_flags_are_those_recorded() {
    let mut found = Lines::new();
    add_flags(&[], &mut found);
    assert_recorded("flags.txt", found);
}

/// The server's tests hold what each route takes and gives.
#[test]
fn the_routes_are_those_recorded() {
    let source = fs::read_to_string(in_crates("server/src/http/routes.rs")).unwrap();
    let route = |rest: &str| {
        let (path, handler) = rest.split_once("\", ")?;
        let method = ["get", "delete"].into_iter().find(|method| handler.starts_with(method)).unwrap_or("post");
        Some(format!("{} {path}", method.to_uppercase()))
    };
    assert_recorded("routes.txt", source.split(".route(\"").skip(1).filter_map(route).collect());
}

fn items_of(path: &Path) -> Vec<Item> {
    match path.extension() {
        None => files_in(path).iter().flat_map(|path| items_of(path)).collect(),
        Some(kind) if kind == "rs" => syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap().items,
        Some(_) => Vec::new(),
    }
}

/// Each name that a `use` brings, with the name that it gives.
fn exports(tree: &UseTree) -> Vec<[String; 2]> {
    match tree {
        UseTree::Path(path) => exports(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(exports).collect(),
        UseTree::Name(name) => vec![[name.ident.to_string(), name.ident.to_string()]],
        UseTree::Rename(pair) => vec![[pair.ident.to_string(), pair.rename.to_string()]],
        UseTree::Glob(_) => panic!("the interface names what it exports"),
    }
}

/// What users can see of the item with this name, a line for each part.
fn describe(name: &str, items: &[Item]) -> Vec<String> {
    let is_public = |visibility: &Visibility| matches!(visibility, Visibility::Public(_));
    let has = |attributes: &[Attribute], word| attributes.iter().any(|each| text_of(each).contains(word));
    let mut lines = Vec::new();
    let header = |kind: &str, attributes: &[Attribute]| {
        let open = if has(attributes, "[non_exhaustive]") { ", not exhaustive" } else { "" };
        let derived = attributes.iter().filter(|attribute| attribute.path().is_ident("derive"));
        let derived = derived.map(|attribute| text_of(&attribute.meta.require_list().unwrap().tokens));
        let traits = derived.flat_map(|list| Vec::from_iter(list.split(", ").map(|name| format!("impl {name}"))));
        Vec::from_iter(traits.chain([format!("{kind}{open}")]))
    };
    for item in items {
        match item {
            Item::Fn(item) if item.sig.ident == name && is_public(&item.vis) => lines.push(text_of(&item.sig)),
            Item::Type(item) if item.ident == name && is_public(&item.vis) => lines.push(text_of(&item.ty)),
            Item::Struct(item) if item.ident == name && is_public(&item.vis) => {
                let fields = item.fields.iter().filter(|field| is_public(&field.vis));
                lines.extend(fields.map(|syn::Field { ident, ty, .. }| text_of(&quote!(#ident: #ty))));
                lines.extend(header("struct", &item.attrs));
            }
            Item::Enum(item) if item.ident == name && is_public(&item.vis) => {
                lines.extend(item.variants.iter().map(|variant| {
                    let (name, types) = (&variant.ident, variant.fields.iter().map(|field| &field.ty));
                    text_of(&quote!(#name(#(#types),*)))
                }));
                lines.extend(header("enum", &item.attrs));
            }
            Item::Trait(item) if item.ident == name => lines.extend(item.items.iter().filter_map(|item| match item {
                TraitItem::Fn(method) => Some(text_of(&method.sig)),
                _ => None,
            })),
            Item::Impl(block) if matches!(&*block.self_ty, Type::Path(own) if own.path.segments[0].ident == name) => {
                lines.extend(block.trait_.iter().map(|(_, name, _)| format!("impl {}", text_of(name))));
                lines.extend(block.items.iter().filter_map(|item| match item {
                    ImplItem::Fn(method) if is_public(&method.vis) && !has(&method.attrs, "doc(hidden)") => {
                        Some(text_of(&method.sig).replace("(mut self", "(self"))
                    }
                    ImplItem::Const(constant) if is_public(&constant.vis) => Some(format!("const {}", constant.ident)),
                    _ => None,
                }));
            }
            _ => {}
        }
    }
    lines
}

fn text_of(tokens: &impl ToTokens) -> String {
    let tight =
        [(" (", "("), (" ,", ","), (" :", ":"), (":: ", "::"), ("& ", "&"), (" <", "<"), ("< ", "<"), (" >", ">")];
    tight.iter().fold(tokens.to_token_stream().to_string(), |text, (loose, tight)| text.replace(loose, tight))
}

#[test]
fn the_rust_api_is_that_recorded() {
    let mut found = Lines::new();
    let kernels = items_of(&in_crates("lowbeam/src/kernels.rs"));
    found.extend(describe("Gpu", &kernels).iter().map(|line| format!("kernels::Gpu: {line}")));
    for (module, items) in [("", items_of(&in_crates("lowbeam/src/lib.rs"))), ("kernels::", kernels)] {
        for item in items {
            let Item::Use(syn::ItemUse { vis: Visibility::Public(_), tree: UseTree::Path(path), .. }) = item else {
                continue;
            };
            let from = path.ident.to_string();
            let home =
                from.strip_prefix("lowbeam_").map_or(format!("lowbeam/src/{from}.rs"), |name| format!("{name}/src"));
            let mut items = items_of(&in_crates(&home));
            // A type's methods may stand in any file of its crate.
            if !from.starts_with("lowbeam_") {
                items.extend(
                    items_of(&in_crates("lowbeam/src")).into_iter().filter(|item| matches!(item, Item::Impl(_))),
                );
            }
            for [name, public] in exports(&path.tree) {
                let lines = describe(&name, &items);
                assert!(!lines.is_empty(), "{public} is not defined in {home}");
                found.extend(lines.iter().map(|line| format!("{module}{public}: {line}")));
            }
        }
    }
    assert_recorded("rust.txt", found);
}
