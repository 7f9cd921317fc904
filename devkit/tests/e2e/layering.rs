//! Imports follow the layer order in `docs/architecture.md` and form no cycle.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs,
    path::Path,
};

use devkit::environment::get_repository_root;
use syn::visit::{self, Visit};

/// A module's path in its crate.
type ModulePath = Vec<String>;

/// The paths of its own crate that one file names outside its tests.
#[derive(Default)]
struct FileImports {
    module: ModulePath,
    /// The enclosing segments of the `use` tree that is being visited.
    use_prefix: Vec<String>,
    paths: BTreeSet<ModulePath>,
    /// The path of each name that a `use` brings into scope.
    aliases: BTreeMap<String, ModulePath>,
}

impl FileImports {
    /// Converts `path` to a path from the crate root, assuming that an unqualified path starts at a
    /// child module.
    fn to_absolute_module_path(&self, path: &[String]) -> ModulePath {
        match path[0].as_str() {
            "crate" => path[1..].into(),
            "super" => [&self.module[..self.module.len() - 1], &path[1..]].concat(),
            _ => [&self.module, path].concat(),
        }
    }

    fn record_imported_path(&mut self, path: &[String]) {
        if ["crate", "super"].contains(&path[0].as_str()) {
            self.paths.insert(self.to_absolute_module_path(path));
        }
    }

    fn record_use_declaration(&mut self, name: &syn::Ident, alias: &syn::Ident) {
        let path = [&self.use_prefix[..], &[name.to_string()]].concat();
        self.record_imported_path(&path);
        self.aliases
            .insert(alias.to_string(), self.to_absolute_module_path(&path));
    }
}

impl Visit<'_> for FileImports {
    /// Skips inline modules, which hold tests or one platform's part of the file.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_use_path(&mut self, path: &syn::UsePath) {
        self.use_prefix.push(path.ident.to_string());
        visit::visit_use_path(self, path);
        self.use_prefix.pop();
    }

    fn visit_use_name(&mut self, name: &syn::UseName) {
        self.record_use_declaration(&name.ident, &name.ident);
    }

    fn visit_use_rename(&mut self, rename: &syn::UseRename) {
        self.record_use_declaration(&rename.ident, &rename.rename);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string());
        self.record_imported_path(&segments.collect::<Vec<_>>());
        visit::visit_path(self, path);
    }
}

type CrateImports = BTreeMap<ModulePath, FileImports>;
/// The modules that each module imports.
type ImportGraph = BTreeMap<ModulePath, BTreeSet<ModulePath>>;

/// Parses each Rust file under `directory`, which is the source of module `parent`.
fn read_directory_imports(directory: &Path, parent: &[String]) -> CrateImports {
    let mut files = CrateImports::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if !["mod", "lib", "main"].contains(&name) {
            module.push(name.into());
        }
        if path.is_dir() {
            files.extend(read_directory_imports(&path, &module));
        } else if path.extension().is_some_and(|extension| extension == "rs")
            && !name.starts_with("test")
        {
            let imports = files.entry(module.clone()).or_default();
            imports.module = module;
            imports.visit_file(&syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap());
        }
    }
    files
}

fn read_package_imports(package: &str) -> CrateImports {
    read_directory_imports(&get_repository_root().join(package).join("src"), &[])
}

/// Returns the module that defines the item at `path`, following re-exports.
fn find_defining_module(files: &CrateImports, path: &[String]) -> ModulePath {
    let is_module = |length: &usize| files.contains_key(&path[..*length]);
    let (module, item) = path.split_at((0..=path.len()).rfind(is_module).unwrap());
    match item
        .first()
        .and_then(|name| files[module].aliases.get(name))
    {
        Some(target) if target != path => find_defining_module(files, target),
        _ => module.into(),
    }
}

/// An import of a file also imports each directory around it that the importer is not in. A
/// module's imports of its own descendants are omitted: a child may use its parent's types.
fn build_import_graph(files: &CrateImports) -> ImportGraph {
    let mut graph = ImportGraph::new();
    for (module, imports) in files {
        let edges = graph.entry(module.clone()).or_default();
        let targets = imports
            .paths
            .iter()
            .map(|path| find_defining_module(files, path));
        for target in targets.filter(|target| !target.starts_with(module)) {
            let directories = (1..target.len()).map(|length| target[..length].to_vec());
            edges.extend(directories.filter(|directory| !module.starts_with(directory)));
            edges.insert(target);
        }
    }
    graph
}

/// Returns the shortest cycle through each module that is in a cycle, as `a -> b -> a`.
fn find_import_cycles(graph: &ImportGraph) -> Vec<String> {
    let find_cycle_through = |start: &ModulePath| {
        let mut visited = BTreeSet::new();
        let mut queue = VecDeque::from([(start, start.join("::"))]);
        while let Some((module, route)) = queue.pop_front() {
            for next in graph.get(module).into_iter().flatten() {
                let route = format!("{route} -> {}", next.join("::"));
                if next == start {
                    return Some(route);
                }
                queue.extend(visited.insert(next).then_some((next, route)));
            }
        }
        None
    };
    graph.keys().filter_map(find_cycle_through).collect()
}

#[test]
fn daemon_modules_import_only_lower_layers() {
    let page = fs::read_to_string(get_repository_root().join("docs/architecture.md")).unwrap();
    let table = page
        .split_once("| Modules | Own |")
        .unwrap()
        .1
        .split_once("\n\n")
        .unwrap()
        .0;
    let rows: Vec<_> = table
        .lines()
        .filter_map(|line| line.split('|').nth(1))
        .collect();
    let row = |module: &str| {
        rows.iter()
            .position(|row| row.contains(&format!("`{module}`")))
            .expect(module)
    };
    for (module, FileImports { paths, .. }) in read_package_imports("harnessd") {
        for (from, to) in paths
            .iter()
            .filter_map(|path| module.first().zip(path.first()))
        {
            assert!(from == to || row(from) < row(to), "{module:?} imports {to}");
            assert!(
                (from.as_str(), to.as_str()) != ("tasks", "rooms"),
                "{module:?} imports {to}"
            );
        }
    }
}

#[test]
fn imports_in_each_package_have_no_cycle() {
    let cycles = ["harnessd", "harnessctl", "proto", "devkit"]
        .map(|package| find_import_cycles(&build_import_graph(&read_package_imports(package))));
    assert_eq!(cycles.concat(), [""; 0]);
}

#[test]
fn cycle_of_four_through_reexport_is_found() {
    let directory = tempfile::tempdir().unwrap();
    for (name, source) in [
        ("lib", "pub use a::A;"),
        ("a", "use super::b::B;"),
        ("b", "use crate::c::C as Renamed;"),
        ("c", "fn run() { crate::d::run() }"),
        ("d", "use super::A;"),
        ("outside", "use super::A;"),
    ] {
        fs::write(directory.path().join(format!("{name}.rs")), source).unwrap();
    }
    let cycles = find_import_cycles(&build_import_graph(&read_directory_imports(
        directory.path(),
        &[],
    )));
    assert_eq!(cycles.len(), 4, "{cycles:?}");
    assert_eq!(cycles[0], "a -> b -> c -> d -> a");
}

#[test]
fn api_messages_appear_only_in_control() {
    let mut grep = std::process::Command::new("grep");
    let found = grep
        .args(["-rlE", r"\bv1::", "harnessd/src"])
        .current_dir(get_repository_root())
        .output()
        .unwrap();
    let files = String::from_utf8(found.stdout).unwrap();
    assert!(
        !files.is_empty() && files.lines().all(|file| file.contains("/control/")),
        "{files}"
    );
}
