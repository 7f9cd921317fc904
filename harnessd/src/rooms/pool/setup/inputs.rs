//! Decides whether a change of the base invalidates the result of the setup command.

use std::sync::LazyLock;

use glob::Pattern;

/// Lowercase patterns for the file names of lock files, manifests and toolchain declarations.
const MANIFEST_PATTERNS: &str = "\
    *.lock *.lockb *.lockfile *.locked *[-._]lock.* *.resolved *.sum *.patch \
    package.json npm-shrinkwrap.json pnpm-workspace.yaml .npmrc .yarnrc* .pnpmfile.* deno.json* \
    bunfig.toml lerna.json .nvmrc .*-version .tool-versions *mise*.toml .sdkmanrc \
    *requirements*.txt *requirements*.in constraints*.txt pyproject.toml setup.py setup.cfg \
    pipfile uv.toml pixi.toml environment*.y*ml \
    cargo.toml rust-toolchain* go.mod go.work gemfile gems.rb *.gemspec composer.json \
    pom.xml *.gradle *.gradle.kts gradle*.properties maven-wrapper.properties *.versions.toml \
    *.sbt deps.edn project.clj \
    *.*proj *.sln *.slnx directory.*.props packages.config nuget.config global.json paket.* \
    mix.exs rebar.config gleam.toml pubspec.yaml package.swift podfile *.podspec cartfile \
    *.cabal cabal.project* stack.yaml package.yaml *.opam dune-project cpanfile description \
    project.toml manifest.toml build.zig.zon conanfile.* vcpkg.json cmakelists.txt meson.build \
    *.nix *.bazel workspace *makefile justfile taskfile.y*ml";

static PATTERNS: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
    let patterns = MANIFEST_PATTERNS.split_whitespace();
    patterns
        .filter_map(|pattern| Pattern::new(pattern).ok())
        .collect()
});

/// Whether the file at `path` is a lock file or manifest, or is named in `command`.
pub(super) fn is_setup_input(path: &str, command: &str) -> bool {
    let lowercase_path = path.to_lowercase();
    let mut components = lowercase_path.rsplit('/');
    let name = components.next().unwrap_or_default();
    let is_separator =
        |character: char| character.is_whitespace() || ";&|<>()=".contains(character);
    let mut arguments = command
        .split(is_separator)
        .map(|word| word.trim_matches(['"', '\'']));
    PATTERNS.iter().any(|pattern| pattern.matches(name))
        || components.next() == Some("requirements")
        // The command may change the directory first, so only the file names are compared.
        || arguments.any(|argument| argument.rsplit('/').next() == path.rsplit('/').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn manifest_patterns_all_compile() {
        assert_eq!(PATTERNS.len(), MANIFEST_PATTERNS.split_whitespace().count());
    }

    #[test]
    fn changed_file_is_input_only_if_manifest_or_named_in_command() {
        let command = "npm ci&&(cd tools; sh ./bin/install.sh)";
        let inputs = "package-lock.json web/pnpm-lock.yaml Cargo.toml api/go.sum Gemfile uv.lock \
                      requirements/dev.txt .python-version App.csproj tools/bin/install.sh";
        for path in inputs.split_whitespace() {
            assert!(is_setup_input(path, command), "{path}");
        }
        for path in [
            "README.md",
            "src/clock.js",
            "src/lock.rs",
            "docs/install.md",
        ] {
            assert!(!is_setup_input(path, command), "{path}");
        }
    }
}
