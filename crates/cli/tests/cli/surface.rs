//! The flags, the routes and the Rust API, against their records in `tests/released`.

use crate::support::*;
use quote::{ToTokens, quote};
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use syn::{Attribute, Field, ImplItem, Item, ItemImpl, ItemUse, TraitItem, Type, UseTree, Visibility};

type Lines = BTreeSet<String>;

/// Compares lines with a record. It leaves them in a file of the same name, which can become the new record.
fn assert_recorded(name: &str, found: Lines) {
    let recorded = fs::read_to_string(fixture("../released").join(name)).unwrap_or_default();
    let recorded: Lines = recorded.lines().map(String::from).collect();
    let present = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&present, found.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    let gone: Vec<_> = recorded.difference(&found).collect();
    let new: Vec<_> = found.difference(&recorded).collect();
    assert!(gone.is_empty(), "these have gone or changed, which breaks programs: {gone:#?}");
    assert!(new.is_empty(), "copy {} to tests/released, to record {new:#?}", present.display());
}

fn in_crates(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Adds the flags and arguments in the help of the subcommand that `words` name, and of those below it.
fn add_flags(words: &[&str], found: &mut Lines) {
    let help = Command::new(env!("CARGO_BIN_EXE_lowbeam")).args(words).arg("-h").succeeds().stdout;
    let command = [&["lowbeam"], words].concat().join(" ");
    for section in help.split("\n\n") {
        let entries = section.lines().skip(1).filter(|line| line.starts_with("  "));
        for entry in entries.filter_map(|line| line.trim().split("  ").next()) {
            // The options of `cluster` and `distill` are recorded with the Python package's names.
            if section.starts_with("Commands:") && !["help", "cluster", "distill"].contains(&entry) {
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

/// The top-level items of a Rust file, or of all those in a folder and below it.
fn items_of(path: &Path) -> Vec<Item> {
    match path.extension() {
        None => files_in(path).iter().flat_map(|path| items_of(path)).collect(),
        Some(extension) if extension == "rs" => syn::parse_file(&fs::read_to_string(path).unwrap()).unwrap().items,
        Some(_) => Vec::new(),
    }
}

/// One name in a `pub use`.
struct Export {
    /// The item's name where it is defined.
    defined_as: String,
    /// The name by which users know it.
    public_name: String,
}

fn exports(tree: &UseTree) -> Vec<Export> {
    let export = |defined_as: &syn::Ident, public_name: &syn::Ident| Export {
        defined_as: defined_as.to_string(),
        public_name: public_name.to_string(),
    };
    match tree {
        UseTree::Path(path) => exports(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(exports).collect(),
        UseTree::Name(name) => vec![export(&name.ident, &name.ident)],
        UseTree::Rename(pair) => vec![export(&pair.ident, &pair.rename)],
        UseTree::Glob(_) => panic!("the interface names what it exports"),
    }
}

/// The items among which to look for what the `lowbeam` crate exports from a module of its own, or from another crate.
fn items_exported_from(origin: &str) -> Vec<Item> {
    if let Some(other_crate) = origin.strip_prefix("lowbeam_") {
        return items_of(&in_crates(other_crate).join("src"));
    }
    let sources = in_crates("lowbeam/src");
    let module = sources.join(origin);
    let mut items = items_of(&if module.is_dir() { module } else { module.with_extension("rs") });
    // A type's methods may stand in any file of its crate.
    items.extend(items_of(&sources).into_iter().filter(|item| matches!(item, Item::Impl(_))));
    items
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn has_attribute(attributes: &[Attribute], text: &str) -> bool {
    attributes.iter().any(|attribute| text_of(attribute).contains(text))
}

/// What users can see of the item with this name, a line for each part.
fn describe(name: &str, items: &[Item]) -> Vec<String> {
    let mut lines = Vec::new();
    for item in items {
        match item {
            Item::Fn(item) if item.sig.ident == name && is_public(&item.vis) => lines.push(text_of(&item.sig)),
            Item::Type(item) if item.ident == name && is_public(&item.vis) => lines.push(text_of(&item.ty)),
            Item::Struct(item) if item.ident == name && is_public(&item.vis) => {
                for Field { ident, ty, .. } in item.fields.iter().filter(|field| is_public(&field.vis)) {
                    lines.push(text_of(&quote!(#ident: #ty)));
                }
                lines.extend(describe_attributes("struct", &item.attrs));
            }
            Item::Enum(item) if item.ident == name && is_public(&item.vis) => {
                for variant in &item.variants {
                    let name = &variant.ident;
                    let types = variant.fields.iter().map(|field| &field.ty);
                    lines.push(text_of(&quote!(#name(#(#types),*))));
                }
                lines.extend(describe_attributes("enum", &item.attrs));
            }
            Item::Trait(item) if item.ident == name => {
                for member in &item.items {
                    if let TraitItem::Fn(method) = member {
                        lines.push(text_of(&method.sig));
                    }
                }
            }
            Item::Impl(block) if is_impl_of(block, name) => lines.extend(describe_impl(block)),
            _ => {}
        }
    }
    lines
}

/// The traits that a struct or an enum derives, and whether it is exhaustive.
fn describe_attributes(keyword: &str, attributes: &[Attribute]) -> Vec<String> {
    let mut lines = Vec::new();
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("derive")) {
        let traits = text_of(&attribute.meta.require_list().unwrap().tokens);
        lines.extend(traits.split(", ").map(|name| format!("impl {name}")));
    }
    let remark = if has_attribute(attributes, "[non_exhaustive]") { ", not exhaustive" } else { "" };
    lines.push(format!("{keyword}{remark}"));
    lines
}

fn is_impl_of(block: &ItemImpl, name: &str) -> bool {
    matches!(&*block.self_ty, Type::Path(self_type) if self_type.path.segments[0].ident == name)
}

/// The trait that a block implements, or its public methods and constants.
fn describe_impl(block: &ItemImpl) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some((_, implemented, _)) = &block.trait_ {
        lines.push(format!("impl {}", text_of(implemented)));
    }
    for member in &block.items {
        match member {
            ImplItem::Fn(method) if is_public(&method.vis) && !has_attribute(&method.attrs, "doc(hidden)") => {
                // A caller cannot tell `mut self` from `self`.
                lines.push(text_of(&method.sig).replace("(mut self", "(self"));
            }
            ImplItem::Const(constant) if is_public(&constant.vis) => lines.push(format!("const {}", constant.ident)),
            _ => {}
        }
    }
    lines
}

/// Prints tokens about as rustfmt would, without the spaces that `quote` puts between all of them.
fn text_of(tokens: &impl ToTokens) -> String {
    let spacings =
        [(" (", "("), (" ,", ","), (" :", ":"), (":: ", "::"), ("& ", "&"), (" <", "<"), ("< ", "<"), (" >", ">")];
    let mut text = tokens.to_token_stream().to_string();
    for (loose, tight) in spacings {
        text = text.replace(loose, tight);
    }
    text
}

/// Adds a description of everything that the `pub use` lines among `items` export. `prefix` is their module's path.
fn add_exports(prefix: &str, items: &[Item], found: &mut Lines) {
    for item in items {
        let Item::Use(ItemUse { vis: Visibility::Public(_), tree: UseTree::Path(path), .. }) = item else { continue };
        let origin = path.ident.to_string();
        let candidates = items_exported_from(&origin);
        for Export { defined_as, public_name } in exports(&path.tree) {
            let lines = describe(&defined_as, &candidates);
            assert!(!lines.is_empty(), "{public_name} is not defined in {origin}");
            found.extend(lines.iter().map(|line| format!("{prefix}{public_name}: {line}")));
        }
    }
}

#[test]
fn the_rust_api_is_that_recorded() {
    let mut found = Lines::new();
    add_exports("", &items_of(&in_crates("lowbeam/src/lib.rs")), &mut found);
    let kernels = items_of(&in_crates("lowbeam/src/kernels.rs"));
    add_exports("kernels::", &kernels, &mut found);
    found.extend(describe("Gpu", &kernels).iter().map(|line| format!("kernels::Gpu: {line}")));
    assert_recorded("rust.txt", found);
}
