//! Reads a file of PTX, and indexes its kernels, functions and top-level variables.

use std::collections::HashMap;

use crate::syntax::{self, Statement, Variable};

pub struct Module {
    /// The name by which errors refer to the file.
    pub(crate) path: String,
    /// The file's text with its comments removed. Every line keeps its number.
    text: String,
    /// Maps the name of each kernel or function to the line number and the byte offset at which its
    /// definition starts.
    functions: HashMap<String, (usize, usize)>,
    /// The declaration of each variable.
    variables: HashMap<String, String>,
}

pub(crate) struct Function<'a> {
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    pub body: Vec<(usize, Statement<'a>)>,
}

impl Module {
    pub fn new(path: &str, ptx: &str) -> Self {
        let (mut text, mut functions, mut variables) = (String::new(), HashMap::new(), HashMap::new());
        for (index, line) in ptx.lines().enumerate() {
            let line = line.split("//").next().unwrap_or_default();
            // nvcc indents whatever is inside a function.
            if line.starts_with('.') {
                if !line.contains(".entry") && !line.contains(".func") {
                    let declaration = line.trim_end().trim_end_matches(';');
                    variables.extend(
                        syntax::variable(declaration).map(|own| (own.name.into(), declaration.into())),
                    );
                } else if let Some(start) =
                    line.trim_end().strip_suffix("()").or(line.trim_end().strip_suffix('('))
                {
                    // A definition comes after any declaration, and so replaces it.
                    functions
                        .extend(start.rsplit(' ').next().map(|name| (name.into(), (index + 1, text.len()))));
                }
            }
            text.extend([line, "\n"]);
        }
        Self { path: path.into(), text, functions, variables }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &str> {
        let is_kernel =
            |start: usize| self.text[start..].lines().next().is_some_and(|line| line.contains(".entry"));
        self.functions.iter().filter(move |(_, place)| is_kernel(place.1)).map(|(name, _)| name.as_str())
    }

    /// Returns a copy of the file whose lines `edit` has changed. This is how a test plants a fault.
    pub fn edited(&self, edit: impl FnOnce(&mut [String])) -> Self {
        let mut lines: Vec<String> = self.text.lines().map(String::from).collect();
        edit(&mut lines);
        Self::new(&self.path, &lines.join("\n"))
    }

    pub(crate) fn declaration(&self, variable: &str) -> Option<&str> {
        self.variables.get(variable).map(String::as_str)
    }

    pub(crate) fn function(&self, name: &str) -> Option<Function<'_>> {
        let &(line, start) = self.functions.get(name)?;
        let text = &self.text[start..];
        let (header, body) = text.split_at(text.find('{')?);
        let (before, after) = header.split_once(name)?;
        Some(Function {
            results: in_parentheses(before),
            parameters: in_parentheses(after),
            body: syntax::body(body, line + header.matches('\n').count()),
        })
    }
}

fn in_parentheses(text: &str) -> Vec<Variable<'_>> {
    text.split(['(', ')']).nth(1).unwrap_or_default().split(',').filter_map(syntax::variable).collect()
}
