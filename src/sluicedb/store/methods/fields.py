"""Adding, renaming and dropping fields."""

from sluicedb.store.methods.base import CollectionBase
from sluicedb.store.schema.fields import check_field_names
from sluicedb.store.schema.vectors import Vector, with_vector_field
from sluicedb.store.storage import layouts


class FieldMethods(CollectionBase):
    """The methods that change the schema. None of them rewrites a segment."""

    def add_field(self, name: str, kind: str | Vector) -> None:
        """Declare a metadata field or a vector field. Rows that exist lack it until `update` gives it to them.

        A declared metadata field keeps its kind: a value of another kind is refused. Declaring a field again in the
        same way does nothing.

        Parameters
        ----------
        name : str
            Metadata fields and named vector fields cannot share a name. "vector" names the default vector field.
        kind : str or Vector
            A kind of metadata, such as "integer" or "list of text", or the settings of a vector field.

        Raises
        ------
        InputError
            If the name or the kind is not valid, or the field exists with another kind.
        """
        if isinstance(kind, Vector):
            self._change_schema(lambda schema: with_vector_field(schema, name, kind))
        else:
            self._change_schema(lambda schema: schema.with_declared_field(name, kind))

    def rename_field(self, old: str, new: str) -> None:
        """Give a metadata field or a vector field another name. It keeps its values, and any index.

        Parameters
        ----------
        old : str
        new : str
            A vector field that is renamed to "vector" becomes the default one.

        Raises
        ------
        InputError
            If there is no field `old`, or `new` is in use or not valid.
        """
        check_field_names([new])
        self._rewrite(lambda version, new_path: layouts.renamed(version, old, new, new_path))

    def drop_field(self, name: str) -> None:
        """Remove a metadata field or a vector field from every row. `compact` then erases its values from the disk.

        Parameters
        ----------
        name : str

        Raises
        ------
        InputError
            If there is no such field.
        """
        self._rewrite(lambda version, new_path: layouts.renamed(version, name, None, new_path))
