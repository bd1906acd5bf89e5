"""The stages of ``lower``. Each applies the code of one of the other folders to a whole job."""
